"""Train ResNet-18 and ResNet-50 on JPEGs, and see how near each loader comes to needing none.

no loader         one batch that stays on the device: the most that the model allows
shmring           shmring.vision and RingLoader, with `device` and Normalize
torch DataLoader  Pillow, persistent workers, pinned batches and copies on a second stream

Both loaders take an antialiased random resized crop and a flip, send uint8, and normalise on the
device. The step is SGD in channels-last order, and on a GPU in bfloat16. Files are read again and
again, so they come from the page cache. It needs OpenCV and Pillow.
"""

import contextlib
import functools
import itertools
import os
import sys
import tempfile
from pathlib import Path

import torch

from bench import gpu_jpegs, gpu_trials
from bench.gpu_resnet import CLASSES, MODELS, resnet
from shmring import RingLoader, vision
from shmring._cli.text import aligned
from shmring.vision._decode import extension

SIDE, WIDTH = 224, 64
EPOCH_BATCHES = 400
RESIDENT = "no loader"
NORMALIZE = vision.Normalize(channels_last=True)


class Training:
    """A model and its optimizer. Calling it queues one step, and does not wait for the device."""

    def __init__(self, name, device):
        self.device, self.loss = device, None
        self.model = resnet(name, WIDTH).to(device, memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001, momentum=0.9)

    def __call__(self, batch):
        images, labels = batch
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            scores = self.model(images)
            loss = torch.nn.functional.cross_entropy(scores, labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.loss = loss.detach()


def resident_batch(args):
    images = torch.randn(args.batch_size, SIDE, SIDE, 3, device=args.device).permute(0, 3, 1, 2)
    return images, torch.randint(CLASSES, (args.batch_size,), device=args.device)


def resident_trial(training, args):
    batches = itertools.repeat(resident_batch(args))
    rate, _, _ = gpu_trials.measure(batches, training, 1, args.seconds, args.device)
    return {"images/s": rate * args.batch_size}


def ring_batches(pairs, args):
    steps = [vision.RandomResizedCrop(SIDE, antialias=True), vision.HorizontalFlip()]
    with RingLoader(
        vision.ImageList(pairs, steps),
        args.batch_size,
        num_workers=args.workers,
        device=args.device,
        device_transform=NORMALIZE,
    ) as loader:
        yield from loader.forever()


def pillow_batches(pairs, args):
    dataset = gpu_jpegs.PillowCrops(pairs, SIDE)
    return gpu_trials.torch_batches(dataset, args.batch_size, args.workers, args.device, NORMALIZE)


LOADERS = {"shmring": ring_batches, "torch DataLoader": pillow_batches}


def loader_trial(loader, pairs, training, args):
    with contextlib.closing(loader(pairs, args)) as batches:
        rate, place, (images, labels) = gpu_trials.measure(
            batches, training, args.workers, args.seconds, args.device
        )
        first = place % EPOCH_BATCHES * args.batch_size
        if labels.tolist() != [label for _, label in pairs[first : first + args.batch_size]]:
            raise RuntimeError(f"Batch {place} has the wrong labels.")
        # Crops are random, so only this much is known: normalised pixels lie between -3 and 3.
        if images.shape[1:] != (3, SIDE, SIDE) or not 0 < images.abs().max().item() < 3:
            raise RuntimeError(f"Batch {place} does not hold normalised images.")
        if not training.loss.isfinite().item():
            raise RuntimeError(f"The loss is {training.loss.item()} at batch {place}.")
    return {"images/s": rate * args.batch_size}


def make_trials(pairs, args):
    """For each model the resident batch is first, so cuDNN tunes itself before any loader runs."""
    trials = {}
    for model in MODELS:
        training = Training(model, args.device)
        trials[f"{model}, {RESIDENT}"] = functools.partial(resident_trial, training, args)
        for name, loader in LOADERS.items():
            trials[f"{model}, {name}"] = functools.partial(
                loader_trial, loader, pairs, training, args
            )
    return trials


def as_table(results):
    table = [["", "images/s", "share of no loader"]]
    for model, name in itertools.product(MODELS, [RESIDENT, *LOADERS]):
        figures, resident = results[f"{model}, {name}"], results[f"{model}, {RESIDENT}"]
        share = gpu_trials.ratio(figures, resident, "images/s")
        table.append([f"{model}, {name}", gpu_trials.cell(figures, "images/s"), share])
    return aligned(table)


def main(argv=None):
    cpus = len(os.sched_getaffinity(0))
    parser = gpu_trials.make_parser(__doc__)
    add, positive = parser.add_argument, gpu_trials.positive
    add("--folder", type=Path, help="JPEGs (default: $SHMRING_SAMPLES/imagenet, else generated)")
    add("--workers", type=positive, default=max(1, min(cpus - 1, 15)), help="default: %(default)s")
    add("--batch-size", type=positive, default=256, help="default: %(default)s")
    add("--seconds", type=float, default=3, help="timed in each trial (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    args = gpu_trials.parse(parser, argv)

    if args.device == "cuda":
        torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as scratch:
        paths, files = gpu_jpegs.choose(args.folder, Path(scratch))
        print(files, file=sys.stderr, flush=True)
        pairs = gpu_jpegs.epoch_of(paths, EPOCH_BATCHES * args.batch_size, CLASSES)
        results, errors, rounds = gpu_trials.run_rounds(make_trials(pairs, args), args)
    record = {
        "files": files,
        "decoder": extension.describe(),
        "cpus": cpus,
        "workers": args.workers,
        "batch_size": args.batch_size,
        "rounds": rounds,
        "results": results,
        "errors": errors,
    }
    setting = f"{files}; batches of {args.batch_size}, {args.workers} workers, {cpus} CPUs"
    setting += "; shmring decodes with " + ("its extension" if extension.in_use else "OpenCV")
    return gpu_trials.finish(args, setting, as_table(results), record)


if __name__ == "__main__":
    sys.exit(main())
