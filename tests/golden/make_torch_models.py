"""Write whole PyTorch models' state dicts, inputs and outputs. Run it from the checkout."""

import numpy as np
import torch
from torch import nn


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(5, 4), nn.Parameter(torch.randn(1, 3, 4))
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.lstm, self.gru = nn.LSTM(4, 4, 2, batch_first=True), nn.GRU(4, 4, batch_first=True)
        self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids) + self.places
        return self.head(self.norm(self.gru(self.lstm(self.attention(x, x, x)[0])[0])[0]))


torch.manual_seed(0)
images = nn.Sequential(
    *(nn.Conv2d(2, 4, 3, groups=2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.BatchNorm1d(24)),
    *(nn.Linear(24, 8), nn.Linear(8, 8), nn.Tanh(), nn.Unflatten(1, (2, 2, 2)), nn.GroupNorm(2, 2)),
    *(nn.Conv2d(2, 2, 1), nn.ConvTranspose2d(2, 3, 2)),
)
arrays = {}
for name, model, x in (
    ("images", images, torch.randn(3, 2, 4, 5)),
    ("text", Text(), torch.randint(5, (2, 3))),
):
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.2 if "var" in key else -1, 1)
        arrays[f"{name}/{key}"] = tensor.numpy()
    y = model.eval()(x).detach()
    arrays |= {
        f"{name} {k}": a.movedim(1, -1) if a.ndim == 4 else a for k, a in (("x", x), ("y", y))
    }
np.savez_compressed("tests/golden/torch_models.npz", **arrays)
