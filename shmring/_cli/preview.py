"""`shmring preview`: a contact sheet of one augmented batch."""

import argparse
import functools

from shmring._cli import common
from shmring._loader.loader import RingLoader
from shmring._loader.options import kind_of

SUMMARY = "save a contact sheet of one augmented batch"
DESCRIPTION = f"""Load one shuffled batch through a worker, and save its images with their labels,
boxes, masks, depth, keypoints or captions.

{common.SOURCE_HELP}"""
EXAMPLES = """  shmring preview data/train
  shmring preview detection.py:make_dataset --batch-size 9 --seed 0 -o boxes.jpg"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser, batch_size=16)
    parser.add_argument(
        "-o",
        "--output",
        type=common.output_file,
        default="preview.png",
        metavar="FILE",
        help="a .png or .jpg file, replaced if it exists (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=functools.partial(common.whole_number, least=0),
        metavar="N",
        help="fixes the samples and their augmentation (default: a new one each time)",
    )


def run(args: argparse.Namespace) -> common.Outcome:
    if args.output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise common.UsageError(f"--output must end in .png or .jpg, not {args.output.name}")
    vision = common.import_vision()
    dataset = common.load_source(args.source, args.size)
    shuffle = kind_of(dataset) != "iterable"
    with RingLoader(
        dataset, args.batch_size, shuffle=shuffle, seed=args.seed, num_workers=1
    ) as loader:
        vision.preview(loader, args.output)
        record = {"path": str(args.output), "seed": loader.seed}
    return common.Outcome(record, f"Saved {args.output} (--seed {record['seed']} repeats it).")
