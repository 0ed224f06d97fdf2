"""Train a small segmentation network, and measure its mean IoU after each epoch.

    python examples/train_segmenter.py DATA/images DATA/masks --classes 21 --preview batch.jpg

Each mask is a PNG of class numbers, named as its image. A fifth of the pairs is held out.
"""

import argparse
import itertools

import torch
from torch import nn
from tqdm import tqdm

from shmring import RingLoader, vision

IGNORED = 255  # marks unlabelled pixels in the files, and the borders that the steps add


def make_model(classes):
    layers = []
    for before, after in itertools.pairwise((3, 32, 64, 64, 64)):
        stride = 2 if after > before else 1
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    enlarge = nn.Upsample(scale_factor=4, mode="bilinear")
    return nn.Sequential(*layers, nn.Conv2d(64, classes, 1), enlarge)


def train(model, loader, optimizer, title):
    """Returns the mean loss."""
    model.train()
    total = 0
    for images, masks in tqdm(loader, desc=title, leave=False, disable=None):
        # The masks travel in their file's narrow dtype, and are widened only on the device.
        losses = nn.functional.cross_entropy(
            model(images), masks.long(), ignore_index=IGNORED, reduction="none"
        )
        loss = losses.mean()  # torch's own mean is NaN if every pixel is ignored
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return float(total) / len(loader)


@torch.no_grad()
def mean_iou(model, loader, classes):
    model.eval()
    confusion = 0
    for images, masks in tqdm(loader, desc="validating", leave=False, disable=None):
        truth, guess = masks.long(), model(images).argmax(1)
        pairs = (truth * classes + guess)[truth != IGNORED]
        confusion += pairs.bincount(minlength=classes**2).view(classes, classes)
    both = confusion.diag()
    return float((both / (confusion.sum(0) + confusion.sum(1) - both)).nanmean())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", help="a folder of images")
    parser.add_argument("masks", help="a folder with a mask for each")
    parser.add_argument("--classes", type=int, required=True, help="counting the background")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=256, help="a multiple of 4")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--preview", help="save a sheet of one training batch to this file")
    args = parser.parse_args()
    torch.manual_seed(0)

    augment = [
        vision.RandomResizedCrop(args.size, scale=(0.3, 1)),
        vision.HorizontalFlip(),
        vision.RandomRotation(10),
        vision.ColorJitter(0.2, 0.2, 0.2),
    ]
    centre = [vision.Resize(args.size), vision.CenterCrop(args.size)]
    augmented = vision.SegmentationFolder(args.images, args.masks, augment, fill=IGNORED)
    plain = vision.SegmentationFolder(args.images, args.masks, centre, fill=IGNORED)
    held_out = range(0, len(plain), 5)
    rest = [index for index in range(len(plain)) if index not in held_out]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = make_model(args.classes).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    shared = {"device": device, "device_transform": vision.Normalize(), "seed": 0}
    shuffled = torch.utils.data.SubsetRandomSampler(rest)
    with (
        RingLoader(augmented, args.batch_size, sampler=shuffled, **shared) as training,
        RingLoader(plain, args.batch_size, sampler=held_out, **shared) as validation,
    ):
        if args.preview:
            vision.preview(training, args.preview)
        for epoch in range(1, args.epochs + 1):
            loss = train(model, training, optimizer, f"epoch {epoch}")
            score = mean_iou(model, validation, args.classes)
            print(f"epoch {epoch}: training loss {loss:.3f}, validation mean IoU {score:.1%}")


if __name__ == "__main__":
    main()
