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


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class FlattenChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def build(case: Case, channels_last: bool) -> nn.Module:
    weights: Iterator[Any] = case.weights()
    features = 0

    def layer(spec: Spec) -> nn.Module:
        nonlocal features
        kind, *sizes = spec
        if kind == "residual":
            return Residual(*map(layer, sizes[0]))
        if kind not in ("conv", "dense"):
            return {
                "max": nn.MaxPool2d,
                "avg": nn.AvgPool2d,
                "relu": partial(nn.ReLU, inplace=True),
                "sigmoid": nn.Sigmoid,
                "norm": partial(nn.BatchNorm2d, features),
                "flatten": FlattenChannelsLast if channels_last else nn.Flatten,
                "mean": partial(nn.Sequential, nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            }[kind](*sizes)
        (weight, shape), features = next(weights), sizes[0]
        if kind == "conv":
            made = nn.Conv2d(shape[-1], *sizes[:4], bias=sizes[4])
            weight = weight.transpose(3, 2, 0, 1)
        else:
            made, weight = nn.Linear(*weight.shape), weight.T.reshape(features, *shape)
            weight = (weight if channels_last else np.moveaxis(weight, -1, 1)).reshape(features, -1)
        made.weight.data = torch.tensor(np.ascontiguousarray(weight))
        if made.bias is not None:
            made.bias.data.zero_()
        return made

    layout = torch.channels_last if channels_last else torch.preserve_format
    return nn.Sequential(*map(layer, case.layers)).to(DEVICE, memory_format=layout)


def tensor(x: np.ndarray, channels_last: bool) -> Tensor:
    moved = torch.from_numpy(x).to(DEVICE)
    moved = moved.permute(0, 3, 1, 2) if x.ndim == 4 else moved
    return moved if channels_last else moved.contiguous()


class Contestant:
    threads = torch.get_num_threads()

    def __init__(self, case: Case, x: np.ndarray, y: np.ndarray, setting: str) -> None:
        self.threads = 1 if "one thread" in setting else self.threads
        torch.set_num_threads(self.threads)
        self.case, self.setting, self.orders = case, setting, case.batches()
        self.model, self.graph = build(case, "last" in setting), "graph" in setting
        self.x, y = tensor(x, "last" in setting), torch.from_numpy(y).to(DEVICE)
        self.y = y if case.is_xor else y.long()
        make = partial(torch.optim.Adam, capturable=self.graph) if case.adam else torch.optim.SGD
        self.optimizer = make(self.model.parameters(), case.rate, fused=True)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            if case.is_xor:
                return 0.5 * nn.functional.mse_loss(self.model(x), y)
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
