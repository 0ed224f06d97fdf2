"""Two epochs of three batches, with timm's augmentation, mixup and prefetcher."""

import random

import numpy as np
import record
import timm.data
import torch


def train():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    loader = timm.data.create_loader(
        timm.data.ImageDataset("../classes"),
        (3, 64, 64),
        4,
        is_training=True,
        auto_augment="rand-m9",
        re_prob=0.5,
        collate_fn=timm.data.FastCollateMixup(mixup_alpha=0.5, num_classes=2),
        num_workers=2,
        device=torch.device("cpu"),
    )
    assert type(loader).__name__ == "PrefetchLoader"
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 64 * 64, 2))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        for images, shares in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), shares).backward()
            optimizer.step()
    return record.digest(model.parameters())


if __name__ == "__main__":
    record.save(weights=train())
