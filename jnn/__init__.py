"""Neural networks in JAX whose backward pass is ordinary code."""

from jnn import datasets, models, plots, recipes, rules
from jnn.backends import fusion as _fusion  # noqa: F401  (registers the fast path)
from jnn.gradients.check import gradcheck
from jnn.gradients.features import saliency, strongest_features
from jnn.gradients.functions import per_example_grads, per_example_norms, value_and_grad
from jnn.gradients.trace import trace
from jnn.layers.activation import GELU, ReLU, Sigmoid, Softmax, Tanh
from jnn.layers.base import Layer, Training
from jnn.layers.containers import Residual, Sequential, mlp
from jnn.layers.conv import Conv
from jnn.layers.dense import Dense
from jnn.layers.dropout import Dropout
from jnn.layers.flatten import Flatten
from jnn.layers.norm import BatchNorm, LayerNorm
from jnn.layers.pool import AvgPool, GlobalAvgPool, MaxPool
from jnn.losses import Loss, binary_cross_entropy, cross_entropy, squared_error
from jnn.stored import Stored, load, save
from jnn.training.evaluation import evaluate, predict
from jnn.training.fit import Diverged, Run, fit
from jnn.training.results import Sweep
from jnn.training.sweep import sweep
from jnn.trees import merge

__all__ = [
    "GELU",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Dense",
    "Diverged",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "Layer",
    "LayerNorm",
    "Loss",
    "MaxPool",
    "ReLU",
    "Residual",
    "Run",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Stored",
    "Sweep",
    "Tanh",
    "Training",
    "binary_cross_entropy",
    "cross_entropy",
    "datasets",
    "evaluate",
    "fit",
    "gradcheck",
    "load",
    "merge",
    "mlp",
    "models",
    "per_example_grads",
    "per_example_norms",
    "plots",
    "predict",
    "recipes",
    "rules",
    "saliency",
    "save",
    "squared_error",
    "strongest_features",
    "sweep",
    "trace",
    "value_and_grad",
]
