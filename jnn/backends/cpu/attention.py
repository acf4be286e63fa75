"""Attention, on a few queries at a time, whose scores never leave the cache.

The scores are held transposed, a key to a row, so that the softmax moves nothing between lanes.
"""

import math
from collections.abc import Iterator
from typing import Any

from jax import Array

from jnn.backends.cpu.plan import Block, Plan, Stage
from jnn.backends.cpu.steps import padded, product
from jnn.backends.cpu.views import View
from jnn.layers.attention import Attention

QUERIES, MOST_TURNS = 64, 32
"""How many queries go through at a time: more, if a sequence would take more turns than this."""


def heads_forward(q: Array, k: Array, v: Array, visible: Array, layer: Attention) -> Any:
    plan, stage, (qs, ks, vs), seen = _begin(layer, visible, q, k, v)
    ys = plan.output(qs.shape)
    for block in stage:
        own_q, own_k, own_v, y = (block.of(each)[0] for each in (qs, ks, vs, ys))
        own_v = padded(block, own_v)
        for queries, keys, p in _weights(block, own_q, own_k, block.of(seen), layer):
            product(block, p("str"), own_v[keys]("tsc"), y[queries]("rsc"))
    return plan.run()


def heads_backward(
    q: Array, k: Array, v: Array, dy: Array, visible: Array, layer: Attention
) -> Any:
    plan, stage, inputs, seen = _begin(layer, visible, q, k, v, dy)
    outputs, depth = [plan.output(inputs[0].shape) for _ in "qkv"], inputs[0].shape[-1]
    for block in stage:
        own_q, own_k, own_v, own_dy, dq, dk, dv = (block.of(a)[0] for a in (*inputs, *outputs))
        wide_q, wide_k, wide_dy = (padded(block, each) for each in (own_q, own_k, own_dy))
        weights = _weights(block, own_q, own_k, block.of(seen), layer)
        for (queries, keys, p), (_, _, dp) in zip(
            weights, _products(block, own_dy, own_v, layer), strict=True
        ):
            block.run("softmax_backward", p("stc"), dp("stc"), depth, ragged=True)
            add = queries.stop < len(
                seen[0].cells
            )  # the last queries come first, and see every key
            product(block, p("srt"), wide_dy[queries]("tsc"), dv[keys]("rsc"), add=add)
            product(block, dp("srt"), wide_q[queries]("tsc"), dk[keys]("rsc"), add=add)
            product(block, dp("str"), wide_k[keys]("tsc"), dq[queries]("rsc"))
    return plan.run()


def _begin(
    layer: Attention, visible: Array, *arrays: Array
) -> tuple[Plan, Stage, list[View], View]:
    """Return a plan, a stage over the rows, the arrays as (N, T, heads, D), and ``visible``."""
    plan, (*lead, steps, features) = Plan(visible.dtype), arrays[0].shape
    rows = math.prod(lead)
    views = [plan.input(a, (rows, steps, features)) for a in arrays]
    work = rows * steps * plan.whole(steps) * len(arrays) * features / plan.lanes
    heads = [view.reshape(rows, steps, layer.heads, -1) for view in views]
    return plan, plan.stage(rows, 1, work, exactly=True), heads, plan.input(visible, (rows, steps))


def _weights(
    block: Block, q: View, k: View, visible: View, layer: Attention
) -> Iterator[tuple[slice, slice, View]]:
    for queries, keys, scores in _products(block, q, k, layer):
        block.run("softmax", scores("stc"), visible[:, queries](), q.shape[-1], ragged=True)
        yield queries, keys, scores


def _products(
    block: Block, q: View, k: View, layer: Attention
) -> Iterator[tuple[slice, slice, View]]:
    """Yield some queries, the keys that they may see, and K Qᵀ as (heads, keys, queries)."""
    plan, (steps, heads, depth) = block.plan, q.shape
    width = plan.whole(min(steps, max(QUERIES, steps // MOST_TURNS)))
    turned, scores = block.scratch((heads, depth, width))[0], block.scratch((steps, width), heads)
    for first in reversed(range(0, steps, width)):
        queries = slice(first, last := min(first + width, steps))
        keys = slice(last if layer.causal else steps)
        block.run("transpose", q[queries]("rsc"), turned("src"))
        own = scores[:, keys, : last - first]
        product(block, k[keys]("rst"), turned("stc"), own("src"))
        yield queries, keys, own
