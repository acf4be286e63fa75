"""The trials of `experiments.bench.features` in PyTorch."""

import timeit

import torch
from torch import Tensor, func, nn

from experiments.bench.cases import CASES, examples
from experiments.bench.with_torch import Contestant, build, tensor
from experiments.bench.worker import mnist, rate

Found = dict[str, float]


def race(folder: str, epochs: str) -> Found:
    x, y, x_test, y_test = mnist(folder, standardised=True)
    job = Contestant(CASES["fast"], x, y, "channels-last eager")
    torch.manual_seed(0)
    for layer in job.model:
        getattr(layer, "reset_parameters", list)()
    job.optimizer = torch.optim.Adam(job.model.parameters(), 0.01, (0.7, 0.9), fused=True)
    batches, cycle = job.batches * int(epochs), torch.optim.lr_scheduler.OneCycleLR
    schedule = cycle(job.optimizer, 0.01, len(batches), cycle_momentum=False)
    for batch in batches:
        job.step(*batch)
        schedule.step()
    with torch.inference_mode():
        outputs = torch.cat([job.model(part) for part in tensor(x_test, True).split(256)])
    return {"accuracy": float((outputs.argmax(1).cpu().numpy() == y_test).mean())}


def norms(folder: str, name: str) -> Found:
    job = _job(folder, name)
    params = {key: value.detach() for key, value in job.model.named_parameters()}

    def norm(x: Tensor, y: Tensor) -> Tensor:
        grads = func.grad(lambda p: _loss(job.model, p, x[None], y[None]))(params)
        return torch.stack([grad.norm() for grad in grads.values()]).norm()

    batch = job.batches[0]
    func.vmap(norm)(*batch)
    return {"seconds": 1 / rate(lambda: len([func.vmap(norm)(*batch).cpu()]))}


def curvature(folder: str, name: str, way: str) -> Found:
    """By BackPACK."""
    from backpack import backpack, extend, extensions

    kinds = {"diagonal": "DiagGGNExact", "sampled-diagonal": "DiagGGNMC", "kfac": "KFLR"}
    extension, job = getattr(extensions, kinds.get(way, "KFAC")), _job(folder, name)
    for layer in job.model:
        layer.inplace = False
    model, loss, (x, y) = extend(job.model), extend(nn.CrossEntropyLoss()), job.batches[0]

    def once() -> int:
        model.zero_grad()
        with backpack(extension()):
            loss(model(x), y).backward()
        return 1

    once()
    return {"seconds": 1 / rate(once, 1.5)}


def many(folder: str, name: str, count: str, way: str) -> Found:
    """Several models: one model's time multiplied, or all mapped together for a part of the job."""
    case, job = CASES[name], _job(folder, name)
    if way == "loop":
        speeds = []
        for threads in {1, torch.get_num_threads()}:
            torch.set_num_threads(threads)
            speeds.append(1 / timeit.timeit(lambda: job.train(case.steps), number=1))
        return {"seconds": int(count) / max(speeds)}
    params = func.stack_module_state([build(case, False) for _ in range(int(count))])[0]
    optimizer = torch.optim.SGD(params.values(), case.rate, fused=True)

    def train(steps: int) -> int:
        for batch in job.batches[:steps]:
            optimizer.zero_grad()
            func.vmap(lambda p, batch=batch: _loss(job.model, p, *batch))(params).sum().backward()
            optimizer.step()
        return steps

    return {"seconds": case.steps / max(rate(lambda: train(500)) for _ in range(3))}


def _job(folder: str, name: str) -> Contestant:
    return Contestant(CASES[name], *examples(CASES[name], *mnist(folder)[:2]), "eager")


def _loss(model: nn.Module, params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
    logits = func.functional_call(model, params, x)
    return nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten())
