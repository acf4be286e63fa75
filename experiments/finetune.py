"""Fine-tune timm's ResNet-18 on the folder of pictures that is named last, a subfolder a class.

It downloads ``timm/resnet18.a1_in1k``, with the huggingface_hub package.
"""

import sys

import jax
import numpy as np
import optax

import jnn


def resnet18(outputs, width=64):
    def normed(features, kernel, stride):
        return [jnn.Conv(features, kernel, stride, kernel // 2, bias=False), jnn.BatchNorm()]

    layers = [*normed(width, 7, 2), jnn.ReLU(), jnn.MaxPool(3, 2, 1)]
    for stage in range(4):
        for stride in 1 + (stage > 0), 1:
            body = *normed(width << stage, 3, stride), jnn.ReLU(), *normed(width << stage, 3, 1)
            shortcut = jnn.Sequential(*normed(width << stage, 1, stride)) if stride > 1 else None
            layers += [jnn.Residual(*body, shortcut=shortcut), jnn.ReLU()]
    imagenet = jnn.Standardise((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return jnn.Sequential(imagenet, *layers, jnn.GlobalAvgPool(), jnn.Dense(outputs))


def pretrained(shape):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    return jnn.from_torch(resnet18(1000), path, shape)


def main():
    if quick := "--quick" in sys.argv:  # a sliver of the network, and no download
        train, test = ((x[:32], y[:32]) for x, y in jnn.datasets.mnist())
    else:
        data = jnn.datasets.load(sys.argv[-1], size=112)
        train, test = data.train, data.test
    train, test = ((np.broadcast_to(x, (*x.shape[:3], 3)), y) for x, y in (train, test))
    shape, classes, epochs = train[0].shape[1:], int(train[1].max()) + 1, 1 if quick else 5
    model = resnet18(classes, 2 if quick else 64)
    model = jnn.Sequential(*model.layers[:7], *model.layers[-2:]) if quick else model

    starts = (
        {"from scratch": {}} if quick else {"pretrained": pretrained(shape), "from scratch": {}}
    )
    for name, given in starts.items():
        given.pop("dense1", None)  # ImageNet's classes
        params = model.init(jax.random.key(0), shape, given=given)
        rate = optax.cosine_decay_schedule(1e-3, epochs * -(-len(train[1]) // 32))
        options = {"epochs": epochs, "batch_size": 32, "augment": jnn.augment.flip}
        run = jnn.fit(model, train, optimizer=optax.adamw(rate), params=params, **options)
        print(f"{name}: test accuracy {jnn.evaluate(model, run.params, test)['accuracy']:.1%}")


if __name__ == "__main__":
    main()
