"""Neural networks in JAX whose backward pass is ordinary code."""

from jnn import augment, curvature, datasets, models, plots, recipes, rules
from jnn.backprop.check import gradcheck
from jnn.backprop.features import saliency, strongest_features
from jnn.backprop.functions import per_example_grads, per_example_norms, value_and_grad
from jnn.backprop.trace import trace
from jnn.core.autodiff import Lambda
from jnn.core.containers import Parallel, Residual, Select, Sequential
from jnn.core.layer import Layer, Training
from jnn.core.padding import pad
from jnn.core.tied import Tied
from jnn.core.trees import merge
from jnn.interop.convolution import conv_general_dilated
from jnn.interop.torch import from_torch
from jnn.layers.activation import GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Softmax, Tanh
from jnn.layers.attention import Attention
from jnn.layers.conv import Conv, ConvTranspose
from jnn.layers.dense import Dense
from jnn.layers.dropout import Dropout
from jnn.layers.embedding import Embedding, Positions
from jnn.layers.flatten import Flatten
from jnn.layers.mlp import mlp
from jnn.layers.norm import BatchNorm, GroupNorm, LayerNorm, RMSNorm, Standardise
from jnn.layers.pool import AvgPool, GlobalAvgPool, MaxPool
from jnn.layers.recurrent import GRU, LSTM
from jnn.layers.reshape import Last, Reshape, Upsample
from jnn.losses import Loss, binary_cross_entropy, cross_entropy, squared_error
from jnn.storage.models import load, save
from jnn.storage.trained import Stored
from jnn.training.divergence import Diverged
from jnn.training.evaluation import evaluate, predict
from jnn.training.fit import Run, fit
from jnn.training.results import Sweep
from jnn.training.sweep import sweep

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Diverged",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "Lambda",
    "Last",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Loss",
    "MaxPool",
    "Parallel",
    "Positions",
    "RMSNorm",
    "ReLU",
    "Reshape",
    "Residual",
    "Run",
    "Select",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Standardise",
    "Stored",
    "Sweep",
    "Tanh",
    "Tied",
    "Training",
    "Upsample",
    "augment",
    "binary_cross_entropy",
    "conv_general_dilated",
    "cross_entropy",
    "curvature",
    "datasets",
    "evaluate",
    "fit",
    "from_torch",
    "gradcheck",
    "load",
    "merge",
    "mlp",
    "models",
    "pad",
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
