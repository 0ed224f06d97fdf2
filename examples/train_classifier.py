"""Train a small classifier on a folder per class, and validate it after each epoch.

python examples/train_classifier.py DATA/train DATA/val
"""

import argparse
import itertools

import torch
from torch import nn
from tqdm import tqdm

from shmring import RingLoader, vision


def make_model(classes):
    layers = []
    for before, after in itertools.pairwise((3, 16, 32, 64, 128)):
        layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))


def train(model, loader, optimizer, title):
    model.train()
    progress = tqdm(loader, desc=title, leave=False, disable=None)
    for step, (images, labels) in enumerate(progress):
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:  # reading the loss waits for the GPU
            progress.set_postfix(loss=loss.item())


@torch.no_grad()
def validate(model, loader):
    model.eval()
    correct = 0
    for images, labels in tqdm(loader, desc="validating", leave=False, disable=None):
        correct += (model(images).argmax(1) == labels).sum()
    return int(correct) / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="a folder per class")
    parser.add_argument("val", help="the same classes, with other images")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--cache", help="a folder for decoded images (default: in memory)")
    parser.add_argument("--preview", help="save a sheet of one training batch to this file")
    args = parser.parse_args()
    torch.manual_seed(0)

    bicubic = {"interpolation": "bicubic", "antialias": True}
    augment = [
        vision.RandomResizedCrop(args.size, **bicubic),
        vision.HorizontalFlip(),
        vision.TrivialAugment(),
        vision.RandomErasing(0.1),
    ]
    centre = [vision.Resize(args.size * 8 // 7, **bicubic), vision.CenterCrop(args.size)]
    training = vision.ImageFolder(args.train, augment, cache=args.cache or True)
    validation = vision.ImageFolder(args.val, centre, classes=training.classes)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = make_model(len(training.classes)).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    normalize, mix = vision.Normalize(channels_last=True), vision.MixBatch(len(training.classes))
    shared = {"batch_size": args.batch_size, "device": device, "seed": 0}
    with (
        RingLoader(training, shuffle=True, device_transform=[normalize, mix], **shared) as batches,
        RingLoader(validation, device_transform=normalize, **shared) as held_out,
    ):
        if args.preview:
            vision.preview(batches, args.preview)
        for epoch in range(1, args.epochs + 1):
            train(model, batches, optimizer, f"epoch {epoch}")
            print(f"epoch {epoch}: validation accuracy {validate(model, held_out):.1%}")


if __name__ == "__main__":
    main()
