"""The manual's code runs, and its commands, names and links exist."""

import importlib.util
import operator
import re
import runpy

import pytest
import typer

import jnn
from jnn.cli import app
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = {page: page.read_text(encoding="utf-8") for page in PAGES}
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks_of(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    has_equinox = importlib.util.find_spec("equinox")
    return [block for block in blocks if has_equinox or "import equinox" not in block]


PROGRAMS = {}  # a page of the release that is the start of one of today's runs as a part of that
for page in *PAGES, *sorted(ROOT.glob("tests/released/*.md")):
    if (code := "\n".join(blocks_of(page))) and not any(
        p.startswith(code) for p in PROGRAMS.values()
    ):
        PROGRAMS[f"{page.parent.name}/{page.name}"] = code


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_code_of_this_manual_and_of_the_released_one_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(PROGRAMS[name], encoding="utf-8")
    runpy.run_path("page.py", run_name="page")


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
