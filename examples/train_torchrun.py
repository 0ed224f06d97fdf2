"""Train a digit classifier with DistributedDataParallel. Each rank has a ring of its own.

    torchrun --standalone --nproc-per-node=2 examples/train_torchrun.py

It uses one GPU per rank where there are any, and the CPU otherwise. It needs scikit-learn.
"""

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset, DistributedSampler

from shmring.torch import DataLoader, RingIterableDataset  # Was: from torch.utils.data


class Digits(Dataset):
    def __init__(self, train):
        images, labels = load_digits(return_X_y=True)
        chosen = (torch.arange(len(labels)) % 5 != 0) == train
        self.images = torch.tensor(images, dtype=torch.float32)[chosen] / 16
        self.labels = torch.tensor(labels)[chosen]
        self.noise = 0.1 if train else 0.0

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] + self.noise * torch.randn(64), self.labels[index]


@torch.no_grad()
def evaluate(model, batches, device):
    counts = torch.zeros(2, device=device)
    for images, labels in batches:
        counts[0] += (model(images).argmax(1) == labels).sum()
        counts[1] += len(labels)
    dist.all_reduce(counts)
    return counts.long().tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2, help="per rank")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)  # Or every rank would draw the same noise.

    dataset = Digits(train=True)
    sampler = DistributedSampler(dataset)
    train = DataLoader(
        dataset,
        batch_size=32,
        sampler=sampler,
        num_workers=args.workers,
        persistent_workers=True,
        device=device,
    )
    # DistributedSampler repeats samples to even out the ranks, which would bias the accuracy.
    held_out = RingIterableDataset(
        Digits(train=False),
        batch_size=128,
        num_workers=1,
        rank=rank,
        world_size=world_size,
        seed=0,
        pad_shards=False,
        device=device,
    )

    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        right, total = evaluate(network, held_out, device)
        if rank == 0:
            print(f"epoch {epoch}: {right} of {total} held-out digits right")
    if rank == 0:
        print(train.stats())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
