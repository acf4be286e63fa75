"""The manual's code runs, and its commands, names and links exist."""

import importlib.util
import operator
import re

import pytest
import typer

import jnn
from jnn.cli import app
from tests.helpers import ROOT, finished, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = {page: page.read_text(encoding="utf-8") for page in PAGES}
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in TEXT[p]], ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", TEXT[page], re.S)
    if not importlib.util.find_spec("equinox"):
        blocks = [block for block in blocks if "import equinox" not in block]
    (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
    finished(python("-W", "error::DeprecationWarning", "page.py", cwd=tmp_path))


@every_page
def test_the_commands_and_names_exist(page):
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(rf"\bjnn ({'|'.join(commands)})\b([^`\n]*)", TEXT[page]):
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= known
    for name in re.findall(r"`jnn\.(\w+(?:\.\w+)*)", TEXT[page]):
        assert operator.attrgetter(name)(jnn)


@every_page
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXT[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", TEXT[target].lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_public_name_is_in_the_manual():
    manual = "".join(TEXT.values())
    assert [name for name in jnn.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []
