"""Train a tiny YOLOv3-style detector at several scales, and validate it after each epoch.

    python examples/train_detector.py DATA/images/train DATA/images/val --preview batch.jpg

The workers encode the training targets, so the loss only compares arrays.
"""

import argparse
import itertools

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from tqdm import tqdm

from shmring import RingLoader, vision

TARGETS = vision.YoloTargets(label_smoothing=0.01)


class Detector(nn.Module):
    """Gives a (batch, grid, grid, anchors, 5 + classes) array for the strides 8, 16 and 32."""

    def __init__(self, classes):
        super().__init__()
        widths = (3, 16, 32, 64, 96, 128)
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.SiLU())
            for a, b in itertools.pairwise(widths)
        )
        self.heads = nn.ModuleList(nn.Conv2d(w, 3 * (5 + classes), 1) for w in widths[3:])
        for head in self.heads:
            nn.init.constant_(head.bias[4 :: 5 + classes], -4)  # most cells hold no object

    def forward(self, images):
        maps = list(itertools.accumulate(self.stages, lambda x, stage: stage(x), initial=images))
        outputs = (head(features) for head, features in zip(self.heads, maps[3:], strict=True))
        return [output.permute(0, 2, 3, 1).unflatten(3, (3, -1)) for output in outputs]


def detection_loss(outputs, batch):
    loss = 0
    for output, stride, anchors in zip(outputs, TARGETS.strides, TARGETS.anchors, strict=True):
        target = batch[f"target_{stride}"]
        loss += cross_entropy(output[..., 4], target[..., 4], reduction="sum")
        found = target[..., 4].nonzero(as_tuple=True)
        guess, truth = output[found], target[found]
        sides = (truth[:, 2:4] / truth.new_tensor(anchors)[found[3]]).log()
        loss += cross_entropy(guess[:, :2], truth[:, :2] / stride % 1, reduction="sum")
        loss += nn.functional.smooth_l1_loss(guess[:, 2:4], sides, reduction="sum")
        loss += cross_entropy(guess[:, 5:], truth[:, 5:], reduction="sum")
    return loss / len(batch["image"])


def train(model, loader, optimizer, title):
    model.train()
    progress = tqdm(loader, desc=title, leave=False, disable=None)
    for batch in progress:
        loss = detection_loss(model(batch["image"]), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=loss.item(), size=batch["image"].shape[-1], refresh=False)


@torch.no_grad()
def validate(model, loader):
    model.eval()
    total = 0
    for batch in tqdm(loader, desc="validating", leave=False, disable=None):
        total += detection_loss(model(batch["image"]), batch) * len(batch["image"])
    return float(total) / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="a list file, or a folder of images with labels/ beside it")
    parser.add_argument("val", help="the same, with other images")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--sizes", type=int, nargs="+", default=[320, 352, 384, 416])
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--preview", help="save a contact sheet of a training batch here")
    args = parser.parse_args()

    augment = [
        vision.CropJitter(),
        vision.HorizontalFlip(),
        vision.Mosaic(p=0.5),
        vision.HueSaturationExposure(),
    ]
    training = vision.YoloDataset(args.train, args.sizes, augment, targets=TARGETS, cache=True)
    classes = training.classes
    validation = vision.YoloDataset(args.val, max(args.sizes), classes=classes, targets=TARGETS)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Detector(len(classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    delivery = {"device": device, "device_transform": vision.Normalize(0, 1)}
    with (
        RingLoader(training, args.batch_size, shuffle=True, **delivery) as train_loader,
        RingLoader(validation, args.batch_size, **delivery) as val_loader,
    ):
        if args.preview:
            vision.preview(train_loader, args.preview)
        for epoch in range(1, args.epochs + 1):
            train(model, train_loader, optimizer, f"epoch {epoch}")
            print(f"epoch {epoch}: validation loss {validate(model, val_loader):.2f}")


if __name__ == "__main__":
    main()
