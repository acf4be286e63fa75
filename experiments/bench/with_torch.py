"""PyTorch, with a fused optimizer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from experiments.bench.cases import Case, Spec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cuda":  # TensorFloat-32, which is JAX's default there
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")


def settings(case: Case) -> list[str]:
    layout = "channels-last " * (len(case.shape) == 3)
    found = ["eager", f"{layout}eager", f"{layout}one thread"]
    found = [f"{layout}eager", f"{layout}graph"] if DEVICE == "cuda" else found
    return list(dict.fromkeys([*found, f"{layout}compile"]))


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.body(x)


class Beside(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


class Embed(nn.Module):
    def __init__(self, tokens: np.ndarray, positions: np.ndarray) -> None:
        super().__init__()
        self.tokens, self.positions = (nn.Parameter(torch.tensor(a)) for a in (tokens, positions))

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.tokens) + self.positions


class Attention(nn.Module):
    """As in nanoGPT: one product for the queries, keys and values, and the fused attention."""

    def __init__(self, heads: int, inputs: nn.Module, output: nn.Module) -> None:
        super().__init__()
        self.heads, self.inputs, self.output = heads, inputs, output

    def forward(self, x: Tensor) -> Tensor:
        qkv = (a.unflatten(2, (self.heads, -1)).transpose(1, 2) for a in self.inputs(x).chunk(3, 2))
        mixed = nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        return self.output(mixed.transpose(1, 2).flatten(2))


class Last(nn.Module):
    def forward(self, results: tuple[Tensor, Any]) -> Tensor:
        return results[0][:, -1]


class FlattenChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def filled(module: nn.Module, *weights: np.ndarray) -> nn.Module:
    """With these weights in order, and biases of zero."""
    rest = iter(weights)
    for name, parameter in module.named_parameters():
        is_weight = name.startswith("weight")
        parameter.data = torch.tensor(next(rest).copy()) if is_weight else parameter.data.zero_()
    return module


def build(case: Case, channels_last: bool) -> nn.Module:
    weights: Iterator[Any] = case.weights()
    features, rank, embeddings = 0, len(case.shape) - 1, []

    def chain(specs: list[Spec]) -> nn.Module:
        return nn.Sequential(*map(layer, specs))

    def linear(count: int = 1) -> nn.Module:
        weight = np.hstack([next(weights)[0] for _ in range(count)])
        return filled(nn.Linear(*weight.shape), weight.T)

    def layer(spec: Spec) -> nn.Module:
        nonlocal features
        kind, *sizes = spec
        features = sizes[0] if kind in ("conv", "linear") else features
        if kind in ("conv", "up", "dense"):
            weight, shape = next(weights)
        if kind == "conv":
            conv = getattr(nn, f"Conv{rank}d")(
                shape[-1], *sizes[:4], bias=sizes[4], groups=sizes[5]
            )
            return filled(conv, np.moveaxis(weight, (-1, -2), (0, 1)))
        if kind == "up":
            up = nn.ConvTranspose2d(shape[-1], sizes[0], 2, 2)
            return filled(up, weight.transpose(3, 2, 0, 1))
        if kind == "dense":
            dense, weight = nn.Linear(*weight.shape), weight.T.reshape(sizes[0], *shape)
            weight = weight if channels_last else np.moveaxis(weight, -1, 1)
            return filled(dense, weight.reshape(sizes[0], -1))
        if kind == "lstm":
            both = [next(weights)[0].T for _ in range(2)]
            return filled(nn.LSTM(both[0].shape[1], sizes[0], batch_first=True), *both)
        if kind == "embed":
            features = sizes[1]
            embeddings.append(Embed(next(weights)[0], next(weights)[0]))
            return embeddings[0]
        if kind == "tied":
            tied = nn.Linear(features, case.ids, bias=False)
            tied.weight = embeddings[0].tokens
            return tied
        return {
            "residual": lambda body, shortcut=(): Residual(chain(body), chain(shortcut)),
            "beside": lambda body: Beside(*map(layer, body)),
            "attention": lambda heads: Attention(heads, linear(3), linear()),
            "linear": lambda _: linear(),
            "max": nn.MaxPool1d if rank == 1 else nn.MaxPool2d,
            "avg": nn.AvgPool2d,
            "relu": partial(nn.ReLU, inplace=True),
            "gelu": partial(nn.GELU, "tanh"),
            "sigmoid": nn.Sigmoid,
            "norm": partial(nn.BatchNorm2d, features),
            "layernorm": partial(nn.LayerNorm, features),
            "flatten": FlattenChannelsLast if channels_last else nn.Flatten,
            "mean": lambda: nn.Sequential(getattr(nn, f"AdaptiveAvgPool{rank}d")(1), nn.Flatten()),
            "last": Last,
        }[kind](*sizes)

    layout = torch.channels_last if channels_last else torch.preserve_format
    return chain(case.layers).to(DEVICE, memory_format=layout)


def tensor(x: np.ndarray, channels_last: bool, is_steps: bool = False) -> Tensor:
    moved = torch.from_numpy(x).to(DEVICE)
    moved = moved if is_steps else moved.movedim(-1, 1)
    return moved if channels_last else moved.contiguous()


class Contestant:
    threads = torch.get_num_threads()

    def __init__(self, case: Case, x: np.ndarray, y: np.ndarray, setting: str) -> None:
        self.threads = 1 if "one thread" in setting else self.threads
        torch.set_num_threads(self.threads)
        self.case, self.setting, self.orders = case, setting, case.batches()
        self.model, self.graph = build(case, "last" in setting), "graph" in setting
        self.x = tensor(x, "last" in setting, case.layers[0][0] == "lstm")
        y = torch.from_numpy(y).to(DEVICE)
        self.y = y if case.is_xor else y.long()
        make = partial(torch.optim.Adam, capturable=self.graph) if case.adam else torch.optim.SGD
        self.optimizer = make(self.model.parameters(), case.rate, fused=True)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            if case.is_xor:
                return 0.5 * nn.functional.mse_loss(self.model(x), y)
            if case.ids:
                return nn.functional.cross_entropy(self.model(x).flatten(0, 1), y.flatten())
            return nn.functional.cross_entropy(self.model(x), y)

        self.loss = torch.compile(loss) if "compile" in setting else loss

    def step(self, x: Tensor, y: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(x, y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def first_step(self) -> float:
        batch = self.take(torch.arange(self.case.batch, device=DEVICE))
        if not self.graph:
            return self.step(*batch).item()
        held, graph = batch, torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            first = [self.step(*held).item() for _ in range(3)][0]
        with torch.cuda.graph(graph):
            loss = self.step(*held)

        def replay(x: Tensor, y: Tensor) -> Tensor:
            held[0].copy_(x)
            held[1].copy_(y)
            graph.replay()
            return loss

        self.step = replay
        return first

    @property
    def batches(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.x.split(self.case.batch), self.y.split(self.case.batch), strict=True))

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Copy whole rows as they lie in memory."""
        if "last" not in self.setting:
            return self.x.index_select(0, rows), self.y.index_select(0, rows)
        x = self.x.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
        return x, self.y.index_select(0, rows)

    def train(self, steps: int) -> int:
        torch.set_num_threads(self.threads)
        left = steps
        while left > 0:
            for rows in torch.from_numpy(next(self.orders)[:left]).to(DEVICE, torch.int64):
                loss, left = self.step(*self.take(rows)), left - 1
        loss.item()
        return steps

    def predictors(self, rows: int) -> dict[str, Callable[[], int]]:
        """One for each batch size worth trying. Compiling may fold and repack the weights."""
        model = build(self.case, "last" in self.setting).eval()
        sizes = (1024, rows) if DEVICE == "cuda" else (32, 128, 512)
        if "compile" in self.setting:
            model, sizes = torch.compile(model, dynamic=False, options={"freezing": True}), (128,)
        if self.threads == 1 and rows > 1:
            return {}

        @torch.inference_mode()
        def predict(size: int) -> int:
            torch.set_num_threads(self.threads)
            if rows == 1:
                return len(model(self.x[:1]).cpu())
            return len(
                torch.cat([model(x) for x in self.x[: rows - rows % size].split(size)]).cpu()
            )

        return {f", {size}": partial(predict, size) for size in {min(size, rows) for size in sizes}}
