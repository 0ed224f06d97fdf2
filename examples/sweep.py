"""Train one model for each learning rate. The images are decoded once, for all of them.

python examples/sweep.py DATA/train --rates 1e-2 1e-3 1e-4
"""

import argparse
import multiprocessing
import sys
import time

import torch
from torch import nn

from shmring import Ring, RingLoader, vision


def train(ring, rate, classes):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = nn.Conv2d(3, 16, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(256, classes)).to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate), []
    with ring.reader(device=device, device_transform=vision.Normalize()) as batches:
        for images, labels in batches:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    last_loss = torch.stack(losses[-10:]).mean()
    # The jobs end together. print() writes the newline apart, so their lines could run into one.
    sys.stdout.write(f"rate {rate:g}: {len(losses)} steps, loss {last_loss:.3f}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="a folder per class")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-2, 1e-3, 1e-4])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=64)
    args = parser.parse_args()

    steps = [vision.RandomResizedCrop(args.size), vision.HorizontalFlip()]
    dataset = vision.ImageFolder(args.train, steps)
    spawn = multiprocessing.get_context("spawn")  # Each job may use CUDA.
    with Ring() as ring, RingLoader(dataset, args.batch_size, shuffle=True, seed=0) as loader:
        classes = len(dataset.classes)
        jobs = [spawn.Process(target=train, args=(ring, rate, classes)) for rate in args.rates]
        for job in jobs:
            job.start()
        # A job that joined later would miss what the others have read by then.
        while ring.readers < len(jobs):
            if not all(job.is_alive() for job in jobs):
                raise SystemExit("A job failed as it started.")
            time.sleep(0.05)
        for _ in range(args.epochs):
            for batch in loader:
                ring.put(batch, timeout=600)
    for job in jobs:
        job.join()
    raise SystemExit(any(job.exitcode for job in jobs))


if __name__ == "__main__":
    main()
