"""One layer's parameters, used in two places.

The container that holds both places lends the parameters on the way forward, and adds the two
gradients on the way back.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from jnn.core import trees
from jnn.core.arrays import Shape, Value
from jnn.core.errors import ShapeError
from jnn.core.layer import Layer, Training, changed
from jnn.core.trees import Params
from jnn.core.wrapper import Wrapper


@dataclass(frozen=True, init=False, repr=False)
class Tied(Wrapper):
    """The layer at ``path`` again, with the same parameters.

    ``transposed`` runs its weight the other way, from its outputs to its inputs, with no bias.
    """

    path: str
    transposed: bool

    kind = "tied"

    def __init__(self, path: str, transposed: bool = False, *, name: str | None = None) -> None:
        if not isinstance(path, str):
            raise TypeError(f"Tied takes a layer's path, such as 'dense1'; got {path!r}")
        vars(self).update(name=name, layer=_Unbound(path), path=path, transposed=bool(transposed))

    def init(self, key: Array, shape: Shape) -> Params:
        return {}

    def __repr__(self) -> str:
        return f"Tied({self.path!r}{', transposed=True' * self.transposed})"


@dataclass(frozen=True)
class _Unbound(Layer):
    path: str

    def forward(self, params: Params, x: Value, training: Training | None = None) -> Any:
        raise ShapeError(f"no Sequential or Parallel around it has a layer {self.path!r} before it")


class Tie(NamedTuple):
    borrower: str
    owner: str
    transposed: bool


def bound(container: Any) -> tuple[dict[str, Layer], tuple[Tie, ...]]:
    """Give each `Tied` the earlier layer that it names. Returns the new children, and the ties."""
    layers = dict(container.walk(containers=True))
    if not any(isinstance(layer, Tied) for layer in layers.values()):
        return container.children(), ()
    inner = {
        trees.join(path, tie.borrower): trees.join(path, tie.owner)
        for path, layer in layers.items()
        for tie in getattr(layer, "tied", ())
    }
    earlier: dict[str, Layer] = {}
    ties: dict[str, Tie] = {}

    def bind(path: str, layer: Layer) -> Layer:
        if isinstance(layer, Tied) and layer.path in earlier and path not in inner:
            owner = earlier[layer.path]
            if isinstance(owner, Tied):
                raise ValueError(f"{path}: tie it to {owner.path!r}, which has the parameters")
            if layer.transposed and not hasattr(owner, "transposed"):
                raise ValueError(f"{path}: {owner!r} cannot be transposed")
            ties[path] = Tie(path, layer.path, layer.transposed)
            again: Any = owner
            layer = changed(layer, layer=again.transposed() if layer.transposed else owner)
        elif isinstance(layer, Tied) and layer.path in earlier and inner[path] != layer.path:
            raise ValueError(
                f"{path}: {layer.path!r} may mean {layer.path} or {inner[path]}. "
                "Give the layer that is meant a name= of its own"
            )
        earlier[path] = layer
        return layer

    return container.map(bind).children(), tuple(ties.values())


def lend(ties: tuple[Tie, ...], params: Params) -> Params:
    """Put the owners' parameters under the borrowers' paths as well."""
    for tie in ties:
        own = trees.at(params, tie.owner)
        own = {"weight": own["weight"]} if tie.transposed and "weight" in own else own
        params = _with(params, tie.borrower, own)
    return params


def repay(ties: tuple[Tie, ...], dparams: Params) -> Params:
    """Move the borrowers' gradients to the owners."""
    if not ties:
        return dparams
    flat, repaid = trees.flatten(dparams), Params()
    for tie in ties:
        borrowed = trees.at(dparams, tie.borrower)
        repaid = trees.add(repaid, trees.nested(tie.owner, borrowed) if borrowed else {})
        flat = {path: d for path, d in flat.items() if not trees.is_inside(path, tie.borrower)}
    return trees.add(trees.unflatten(flat), repaid)


def _with(tree: Params, path: str, branch: Params) -> Params:
    name, _, rest = path.partition("/")
    return tree | {name: _with(tree.get(name, {}), rest, branch) if rest else branch}
