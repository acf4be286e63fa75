"""Two models from Hugging Face, in jnn and in PyTorch. It needs the transformers package."""

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

import jnn
from experiments.finetune import pretrained, resnet18


def timms_resnet18(x: torch.Tensor) -> torch.Tensor:
    """By the tensors' names. timm itself needs torchvision."""
    state = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def normed(x: torch.Tensor, conv: str, norm: str, stride: int) -> torch.Tensor:
        weight = state[f"{conv}.weight"]
        names = "running_mean", "running_var", "weight", "bias"
        z = F.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        return F.batch_norm(z, *(state[f"{norm}.{name}"] for name in names))

    x = F.max_pool2d(normed(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}." for stage in range(1, 5) for block in range(2)):
        stride = 1 + (f"{at}downsample.0.weight" in state)
        y = normed(normed(x, f"{at}conv1", f"{at}bn1", stride).relu(), f"{at}conv2", f"{at}bn2", 1)
        x = (
            y + (normed(x, f"{at}downsample.0", f"{at}downsample.1", 2) if stride > 1 else x)
        ).relu()
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def report(name: str, ours: np.ndarray, theirs: torch.Tensor) -> None:
    error = abs(ours - theirs.detach().numpy()).max() / abs(ours).max()
    print(f"{name}: the logits differ by {error:.1e} of the largest")


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, 224, 224, 3)).astype("f4")
    ours = jnn.predict(resnet18(1000)[1:], pretrained(x.shape[1:]), x)
    report("resnet18", ours, timms_resnet18(torch.from_numpy(x).movedim(-1, 1)))

    name, ids = "distilbert/distilgpt2", rng.integers(50257, size=(2, 128))
    model = jnn.models.gpt(50257, 1024, layers=6, heads=12, features=768)
    params = jnn.from_torch(model, hf_hub_download(name, "model.safetensors"), (128,))
    theirs = AutoModelForCausalLM.from_pretrained(name)
    report(
        "distilgpt2", jnn.predict(model, params, ids), logits := theirs(torch.tensor(ids)).logits
    )
    params = jnn.from_torch(model, theirs.state_dict(), (128,))
    report("distilgpt2, from its state dict", jnn.predict(model, params, ids), logits)
