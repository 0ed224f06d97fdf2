"""Train a small network on a folder per class in plain JAX, split over all of its devices.

python examples/train_jax.py DATA/train
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shmring import RingLoader, vision


def loss_of(weights, images, labels):
    pixels = images.reshape(len(images), -1) / 255 - 0.5
    logits = jax.nn.relu(pixels @ weights[0]) @ weights[1]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


@jax.jit
def step(weights, images, labels):
    loss, gradients = jax.value_and_grad(loss_of)(weights, images, labels)
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="a folder per class")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=64, help="over all devices")
    args = parser.parse_args()

    steps = [vision.RandomResizedCrop(args.size, scale=(0.5, 1)), vision.HorizontalFlip()]
    dataset = vision.ImageFolder(args.train, steps)
    shapes = (args.size**2 * 3, 128), (128, len(dataset.classes))
    keys, initial = jax.random.split(jax.random.key(0)), jax.nn.initializers.he_normal()
    weights = [initial(key, shape) for key, shape in zip(keys, shapes, strict=True)]

    by_rows = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))
    options = {"shuffle": True, "seed": 0, "drop_last": True, "output": "jax", "device": by_rows}
    with RingLoader(dataset, args.batch_size, **options) as loader:
        for epoch in range(1, args.epochs + 1):
            losses = []
            for images, labels in loader:
                weights, loss = step(weights, images, labels)
                losses.append(loss)
            print(f"epoch {epoch}: loss {np.mean(losses):.3f}")


if __name__ == "__main__":
    main()
