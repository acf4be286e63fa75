"""The CPU's fast path: the same mathematics, arranged for what XLA compiles well there.

Three facts about XLA's CPU backend shape this package. Its matrix products are fast and its
convolution gradients are not. Its loops are vectorised only if their last axis is long, which a
channel axis seldom is. And it fuses cheap operations into every consumer, recomputing them there.
"""
