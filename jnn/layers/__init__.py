"""Layers: a pure forward, the hand-coded backward beneath it, and a class that binds the two.

Axis letters: N rows of a batch, H and W height and width, C input channels, F output features,
P positions in a window. ``...`` is any leading axes. ``dv`` is the loss's gradient for ``v``.
"""
