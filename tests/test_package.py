import ast

from tests.helpers import ROOT, finished, python

ORDER = """text trees memory files layers backends losses gradients rules storage training datasets
    models recipes stored plots cli"""


def test_importing_starts_and_changes_nothing():
    code = """if True:
        import sys, jax, optax
        from jax._src import xla_bridge
        before = dict(jax.config.values)
        import jnn
        assert jax.config.values == before and not xla_bridge.backends_are_initialized()
        heavy = {"matplotlib", "pandas", "rich", "typer", "PIL", "numba", "llvmlite"}
        print(heavy & set(sys.modules))"""
    assert finished(python("-c", code)).strip() == "set()"


def test_imports_run_one_way():
    rank = ORDER.split().index
    for path in ROOT.glob("jnn/[a-z]*/**/*.py"), ROOT.glob("jnn/[a-z]*.py"):
        for file in path:
            own = file.relative_to(ROOT).parts[1].removesuffix(".py")
            for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "jnn":
                    used = node.module.split(".")[1:2] or [name.name for name in node.names]
                    assert max(map(rank, used)) <= rank(own), f"{file} imports {used}"


def test_only_the_checker_uses_autodiff():
    transforms = {"grad", "value_and_grad", "vjp", "jvp", "linear_transpose", "jacrev", "linearize"}
    users = {
        file.name
        for file in ROOT.glob("jnn/**/*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in transforms
    }
    assert users == {"check.py", "seam.py"}  # the seam's is for derivatives of a backward
