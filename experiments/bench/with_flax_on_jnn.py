"""Flax, with jnn's convolution as its one other argument."""

import jnn
from experiments.bench import with_flax
from experiments.bench.cases import COLOUR, Case


def settings(case: Case) -> list[str]:
    return with_flax.settings(case) if case.layers in [c.layers for c in COLOUR.values()] else []


class Contestant(with_flax.Contestant):
    convolve = staticmethod(jnn.conv_general_dilated)
