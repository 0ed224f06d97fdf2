"""Classify every image under a folder with a model from Hugging Face.

python examples/classify_folder.py PHOTOS
python examples/classify_folder.py DATA/imagenet --labels DATA/imagenet-labels.txt --check
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm
from transformers import AutoModelForImageClassification

from shmring import Field, Pipeline, vision

SIZE, RESIZE = 224, 256
SPEC = {"image": Field((SIZE, SIZE, 3), "uint8")}
SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}


def preprocess(path, out):
    """What microsoft/resnet-50 was evaluated with: a bicubic resize, then a centre crop."""
    image = Image.fromarray(vision.read_image(path))
    width, height = (side * RESIZE // min(image.size) for side in image.size)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    top, left = (height - SIZE) // 2, (width - SIZE) // 2
    out["image"][...] = pixels[top : top + SIZE, left : left + SIZE]


def postprocess(logits, context):
    score, label = logits.softmax(0).max(0)
    return int(label), float(score)


@torch.no_grad()
def serial(paths, model, device):
    """The same work with nothing overlapped."""
    for path in paths:
        image = np.empty((1, SIZE, SIZE, 3), np.uint8)
        preprocess(path, {"image": image[0]})
        yield postprocess(model({"image": torch.from_numpy(image).to(device)})[0].cpu(), None)


def read_labels(file):
    lines = (line.rsplit(maxsplit=1) for line in file.read_text().splitlines() if line.strip())
    return {(file.parent / name).resolve(): int(label) for name, label in lines}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--labels", type=Path, help="lines of `path index`: report top-1")
    parser.add_argument("--check", action="store_true", help="compare with a serial loop")
    args = parser.parse_args()
    paths = sorted(path for path in args.folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        parser.error(f"{args.folder} holds no images")
    truth = read_labels(args.labels) if args.labels else {}

    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = AutoModelForImageClassification.from_pretrained(args.model).to(device).eval()
    normalize = vision.Normalize()

    def model(batch):
        return network(normalize(batch)["image"]).logits

    found = {}
    options = {"spec": SPEC, "batch_size": args.batch_size, "device": device}
    with Pipeline(preprocess, model, postprocess, **options) as pipe:
        results = pipe.map(paths)
        for path in tqdm(paths, leave=False, disable=None):
            try:
                found[path], score = next(results)
            except (vision.ImageError, OSError) as error:
                tqdm.write(f"skipped: {error}", sys.stderr)
            else:
                tqdm.write(f"{path}: {network.config.id2label[found[path]]} ({score:.0%})")
        print(pipe.stats())

    if args.labels:
        hits = [truth[p.resolve()] == found.get(p) for p in paths if p.resolve() in truth]
        if not hits:
            sys.exit(f"{args.labels} names none of these images. Its paths start from its folder.")
        print(f"top-1: {sum(hits)} of {len(hits)} ({np.mean(hits):.1%})")
    if args.check:
        plain = tqdm(serial(found, model, device), total=len(found), leave=False, disable=None)
        same = sum(found[path] == label for path, (label, _) in zip(found, plain, strict=True))
        print(f"equal to the serial loop: {same} of {len(found)}")
        sys.exit(same != len(found))


if __name__ == "__main__":
    main()
