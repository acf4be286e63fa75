"""ResNet-20 with shifts and flips, on the folder of Fashion-MNIST that is named last."""

import sys

import optax

import jnn

QUICK = "--quick" in sys.argv
EPOCHS, BATCH = (1, 32) if QUICK else (20, 128)
if QUICK:
    train, test = ((x[:40], y[:40]) for x, y in jnn.datasets.mnist())
else:
    data = jnn.datasets.load(sys.argv[-1])
    train, test = data.train, data.test

model = jnn.models.resnet(10, 8 if QUICK else 20)
steps = EPOCHS * -(-len(train[0]) // BATCH)
rate = optax.warmup_cosine_decay_schedule(0, 0.2, steps // 10, steps + 1)
optimizer = optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(rate, 0.9, nesterov=True))
run = jnn.fit(
    model,
    train,
    optimizer=optimizer,
    epochs=EPOCHS,
    batch_size=BATCH,
    augment=[jnn.augment.shift, jnn.augment.flip],
    metrics={"accuracy": lambda logits, y: logits.argmax(-1) == y},
)
print(f"test accuracy {jnn.evaluate(model, run.params, test)['accuracy']:.2%}")
jnn.plots.save(jnn.plots.learning_curves(run, steps // EPOCHS), "runs/experiments/fashion.png")
