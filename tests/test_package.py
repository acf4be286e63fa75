import ast

import pytest

import jnn
from tests.helpers import ROOT, finished, python

ORDER = """version text memory host files core layers backends targets losses backprop rules
    storage.tensors augment training curvature interop
    datasets models recipes storage plots cli"""


def test_importing_starts_and_changes_nothing():
    code = """if True:
        import sys, jax, optax
        from jax._src import xla_bridge
        before = dict(jax.config.values)
        import jnn
        assert jax.config.values == before and not xla_bridge.backends_are_initialized()
        heavy = set("matplotlib pandas rich typer PIL numba llvmlite pyarrow onnx".split())
        print(heavy & set(sys.modules))"""
    assert finished(python("-c", code)).strip() == "set()"


def rank(module):
    parts = module.split(".")[1:]
    return ORDER.split().index(".".join(parts) if parts == ["storage", "tensors"] else parts[0])


def imported(tree):
    """Each name that a file imports, in full."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)


SOURCES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): ast.parse(file.read_text("utf-8"))
    for file in ROOT.glob("jnn/**/[a-z]*.py")
}


def test_imports_run_one_way():
    upward = {
        (module, name)
        for module, tree in SOURCES.items()
        for name in imported(tree)
        if name.startswith("jnn.")
        and rank(name.rpartition(".")[0] if name.rpartition(".")[0] in SOURCES else name)
        > rank(module)
    }
    assert upward == {("jnn.core.layer", "jnn.backprop.apply.apply")}  # when it is called


def uses_autodiff(tree):
    transforms = (
        "grad value_and_grad vjp jvp linear_transpose linearize hessian jacobian jacfwd jacrev"
    )
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    used |= {name.split(".")[-1] for name in imported(tree) if name.startswith("jax")}
    return bool(used & set(transforms.split()))


@pytest.mark.parametrize("code", ["from jax import grad", "jax.jacfwd(f)", "j.hessian(f)"])
def test_the_search_for_autodiff_finds_it(code):
    assert uses_autodiff(ast.parse(code))


def test_no_backward_of_jnns_own_uses_autodiff():
    assert {module for module, tree in SOURCES.items() if uses_autodiff(tree)} == {
        "jnn.backprop.comparisons",  # the oracle
        "jnn.core.autodiff",  # for a user's layer or loss with no gradient
        "jnn.backprop.apply",  # for jax.jvp, which has no backward
        "jnn.training.hooks",  # of the user's objective, down to `apply`
        *(f"jnn.curvature.{name}" for name in ("gauss_newton", "hessian", "output_space")),  # jvp
        "jnn.backends.gpu",  # to reach cuDNN's backward
        "jnn.backends.seam",  # for derivatives of a backward
    }
    kinds, ours = [jnn.Layer], []
    while kinds:
        kinds += (kind := kinds.pop()).__subclasses__()
        ours += [kind] * (
            kind.__module__.startswith("jnn.") and kind.forward is not jnn.Layer.forward
        )
    lacking = {kind.__name__ for kind in ours if kind.backward is jnn.Layer.backward}
    assert lacking == {"Lambda", "_Unbound"}
    assert all(x.hand_coded for x in vars(jnn.losses).values() if isinstance(x, jnn.Loss))
