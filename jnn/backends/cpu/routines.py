"""The loops that kernels are made of. Numba compiles each one when a plan first calls it.

Arguments in order: operands (see `vectors`), whole numbers, and constants that are compiled in.
An operand that is left out has no rows. r counts rows, t terms and c columns.
"""

import math
import mmap
from typing import Any

from numba import types

from jnn.backends.cpu.addresses import reader
from jnn.backends.cpu.structures import STREAM
from jnn.backends.cpu.tiles import product_tile, transform_tile, transpose_tile
from jnn.backends.cpu.vectors import beats, is_zero, where

Operand = Any
stream_at = reader(STREAM)
madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
PAGE, MADV_HUGEPAGE = mmap.PAGESIZE, 14


def product(
    a: Operand,
    b: Operand,
    bias: Operand,
    out: Operand,
    streams: Operand,
    add: int,
    relu: int,
    pace: int,
    tiles: str,
    widest: int,
    panel: int,
    by_column: bool,
) -> None:
    """out[r, c] = bias[c] + Σ_t a[r, t] b[t, c], where b is padded to whole vectors.

    With ``add`` that is added to out, a row at a time, so rows may overlap. With
    ``by_column`` the first factor is a[r, t, c].
    Arithmetic leaves the memory idle, so meanwhile it fetches ``streams``: ``pace`` bytes for each
    term of each of a tile's vectors.
    """
    column, fetching = 0, 0  # the first stream that may be unfinished
    while column < out.width:
        left = (out.width - column + out.lanes - 1) // out.lanes
        panels = (left + widest - 1) // widest
        vectors = (left + panels - 1) // panels
        passes = (a.terms * vectors + panel - 1) // panel
        for step in range(passes):
            first, last = a.terms * step // passes, a.terms * (step + 1) // passes
            adding, rectify = add != 0 or step > 0, relu != 0 and last == a.terms
            row = 0
            while row < out.rows:
                ahead, speed = b.data, 0
                while speed == 0 and fetching < streams.rows:
                    stream = stream_at(streams.data, fetching)
                    if stream.next < stream.end:
                        ahead, speed = stream.next, pace * vectors
                        stream.next += speed * (last - first)
                    else:
                        fetching += 1
                tile = row, column, vectors, first, last, ahead, speed
                row += product_tile(a, b, bias, out, tile, adding, rectify, tiles, by_column)
        column += vectors * out.lanes


def announce(x: Operand, streams: Operand, index: int, size: int) -> None:
    """Make a stream of the ``size`` bytes that follow as many at x."""
    stream = stream_at(streams.data, index)
    stream.next, stream.end = x.data + size, x.data + 2 * size


def use_huge_pages(x: Operand) -> None:
    """XLA maps large buffers anew for each run, and Linux fills huge pages ten times as fast."""
    madvise(x.data & -PAGE, x.end - (x.data & -PAGE), MADV_HUGEPAGE)


def transform(x: Operand, y: Operand, matrices: str, add: bool, relu: bool) -> None:
    """Y = L X Rᵀ for each row, whose terms are a tile. Both are whole vectors wide."""
    for r in range(y.rows):
        for c in range(0, y.width, y.lanes):
            transform_tile(x, y, r, c, matrices, add, relu)


def restore_blanks(windows: Operand, bias: Operand, z: Operand, relu: int) -> None:
    """z = bias exactly, wherever a row's terms are all zero.

    Winograd's rounding leaks into such outputs from their neighbours. On a blank background, with
    a bias of zero, that would be enough to open the ReLU.
    """
    for r in range(z.rows):
        t = c = 0
        while t < windows.terms and is_zero(windows[r, t, c], windows.width - c):
            t, c = (t, c + z.lanes) if c + z.lanes < windows.width else (t + 1, 0)
        for c in range(0, z.width if t == windows.terms else 0, z.lanes):
            value = bias[0, c] if bias.rows else z.zero
            z[r, c] = where(value <= 0, 0, value) if relu else value


def transpose(x: Operand, y: Operand) -> None:
    """y[c, r] = x[r, c], where y is padded to whole vectors."""
    for r in range(0, x.rows, x.lanes):
        for c in range(0, x.width, x.lanes):
            transpose_tile(x, y, r, c)


def copy(x: Operand, y: Operand, filler: int) -> None:
    """y = x. Without x, y is the ``filler``, or minus infinity if that is negative."""
    for r in range(y.rows):
        for c in range(0, y.width, y.lanes):
            if x.rows:
                y[r, c] = x[r, c]
            else:
                y[r, c] = -math.inf if filler < 0 else float(filler)


def sum_squares(x: Operand, y: Operand) -> None:
    for c in range(0, y.width, y.lanes):
        value = y.zero
        for t in range(x.terms):
            value += x[0, t, c] * x[0, t, c]
        y[0, c] = value


def total(x: Operand, start: Operand, y: Operand) -> None:
    """y[r, c] = start[r, c] + Σ_t x[r, t, c]."""
    for r in range(y.rows):
        for c in range(0, y.width, y.lanes):
            value = x[r, 0, c]
            for t in range(1, x.terms):
                value += x[r, t, c]
            y[r, c] = value + start[r, c] if start.rows else value


def finish(z: Operand, skip: Operand, y: Operand, relu: int) -> None:
    """y = z + skip, and then the ReLU if it is asked for."""
    for r in range(y.rows):
        for c in range(0, y.width, y.lanes):
            value = z[r, c] + skip[r, c] if skip.rows else z[r, c]
            y[r, c] = where(value <= 0, 0, value) if relu else value


def relu_backward(y: Operand, dy: Operand, dz: Operand) -> None:
    for r in range(dy.rows):
        for c in range(0, dy.width, dy.lanes):
            dz[r, c] = where(y[r, c] <= 0, 0, dy[r, c])


def max_pool(
    z: Operand, y: Operand, passed: Operand, relu: int, size: int, records: bool, all_ties: bool
) -> None:
    """y = the largest term, or NaN if there is one. Bit t of ``passed`` is set if term t won."""
    for r in range(y.rows):
        for c in range(0, y.width, y.lanes):
            best, winners = z[r, 0, c], passed.zero | 1
            for t in range(1, size):
                value = z[r, t, c]
                if all_ties:
                    winners = where(beats(best, value), winners, winners | 1 << t)
                winners = where(beats(value, best), 1 << t, winners)
                best = where(beats(value, best), value, best)
            stopped = (best <= 0) & (relu != 0)
            y[r, c] = where(stopped, 0, best)
            if records:
                passed[r, c] = where(stopped, 0, winners)


def avg_pool(z: Operand, y: Operand, passed: Operand, relu: int, size: int, records: bool) -> None:
    """y = the mean of the terms. Bit t of ``passed`` is set unless the ReLU stopped term t."""
    for r in range(y.rows):
        for c in range(0, y.width, y.lanes):
            value, bits = y.zero, passed.zero
            for t in range(size):
                term = z[r, t, c]
                stopped = (term <= 0) & (relu != 0)
                value, bits = value + where(stopped, 0, term), where(stopped, bits, bits | 1 << t)
            y[r, c] = value * (1 / size)
            if records:
                passed[r, c] = bits


def pool_backward(
    passed: Operand, dy: Operand, dz: Operand, divisor: int, add: int, size: int
) -> None:
    """Term t of dz gets dy / divisor where bit t of ``passed`` is set."""
    for r in range(dy.rows):
        for c in range(0, dy.width, dy.lanes):
            bits, share = passed[r, c], dy[r, c] * (1 / divisor)
            for t in range(size):
                value = where(bits & 1 << t, share, 0)
                dz[r, t, c] = dz[r, t, c] + value if add else value


def moments(x: Operand, mean: Operand, variance: Operand) -> None:
    """Of each row's terms."""
    for r in range(x.rows):
        for c in range(0, x.width, x.lanes):
            centre, squares = x.zero, x.zero
            for t in range(x.terms):
                centre += x[r, t, c]
            centre = centre / x.terms
            for t in range(x.terms):
                distance = x[r, t, c] - centre
                squares += distance * distance
            mean[r, c], variance[r, c] = centre, squares / x.terms


def normalise(
    x: Operand, mean: Operand, gain: Operand, bias: Operand, skip: Operand, y: Operand, relu: int
) -> None:
    """y = (x - mean) gain + bias + skip, and then the ReLU if it is asked for."""
    for r in range(y.rows):
        for c in range(0, y.width, y.lanes):
            centre, slope, shift = mean[r, c], gain[r, c], bias[r, c]
            for t in range(y.terms):
                value = (x[r, t, c] - centre) * slope + shift
                if skip.rows:
                    value += skip[r, t, c]
                y[r, t, c] = where(value <= 0, 0, value) if relu else value


def norm_sums(x: Operand, mean: Operand, dz: Operand, plain: Operand, weighted: Operand) -> None:
    """plain += Σ_t dz, and weighted += Σ_t dz (x - mean)."""
    for r in range(x.rows):
        for c in range(0, x.width, x.lanes):
            centre, first, second = mean[r, c], x.zero, x.zero
            for t in range(x.terms):
                first += dz[r, t, c]
                second += dz[r, t, c] * (x[r, t, c] - centre)
            plain[r, c] += first
            weighted[r, c] += second


def rectified_sums(
    x: Operand,
    dy: Operand,
    dz: Operand,
    mean: Operand,
    gain: Operand,
    bias: Operand,
    plain: Operand,
    weighted: Operand,
) -> None:
    """dz = dy where `normalise` gave more than zero, and the `norm_sums` of that."""
    for r in range(x.rows):
        for c in range(0, x.width, x.lanes):
            centre, slope, shift, first, second = mean[r, c], gain[r, c], bias[r, c], x.zero, x.zero
            for t in range(x.terms):
                distance = x[r, t, c] - centre
                dz[r, t, c] = value = where(distance * slope + shift <= 0, 0, dy[r, t, c])
                first, second = first + value, second + value * distance
            plain[r, c] += first
            weighted[r, c] += second


def norm_dx(
    x: Operand,
    mean: Operand,
    gain: Operand,
    shift: Operand,
    slope: Operand,
    dz: Operand,
    dx: Operand,
) -> None:
    """dx = gain (dz - shift - slope (x - mean))."""
    for r in range(x.rows):
        for c in range(0, x.width, x.lanes):
            centre, scale, level, tilt = mean[r, c], gain[r, c], shift[r, c], slope[r, c]
            for t in range(x.terms):
                dx[r, t, c] = scale * (dz[r, t, c] - level - tilt * (x[r, t, c] - centre))
