"""Detect objects with DETR in every image under a folder, and draw the boxes on the originals.

python examples/detect_folder.py PHOTOS DRAWN
"""

import argparse
import functools
import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from tqdm import tqdm
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

from shmring import Pipeline, vision

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}


def load_detr(name):
    """Load the checkpoint into transformers' own ResNet-50, since timm's needs torchvision."""
    config = DetrConfig.from_pretrained(name)
    if config.backbone_config.model_type != "timm_backbone":
        return DetrForObjectDetection.from_pretrained(name)
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    parts = {"conv{}": "convolution", "bn{}": "normalization"}
    renames = {}
    for index, (old, new) in enumerate(parts.items()):
        renames[old.format(1)] = f"embedder.embedder.{new}"
        for stage, depth in enumerate(config.backbone_config.depths):
            for block in range(depth):
                theirs, ours = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
                renames[f"{theirs}.downsample.{index}"] = f"{ours}.shortcut.{new}"
                for n in range(3):
                    renames[f"{theirs}.{old.format(n + 1)}"] = f"{ours}.layer.{n}.{new}"
    mapping = {f"conv_encoder.model.{old}.": f"model.{new}." for old, new in renames.items()}
    network, loading = DetrForObjectDetection.from_pretrained(
        name, config=config, key_mapping=mapping, output_loading_info=True
    )
    if loading["missing_keys"]:
        sys.exit(f"{name} is no DETR on a ResNet-50: it lacks {min(loading['missing_keys'])}")
    return network


def postprocess(output, placement, size, threshold):
    """Rows of x1, y1, x2, y2, score and class, in the pixels of the original image."""
    logits, boxes = output
    scores, classes = logits.softmax(-1)[:, :-1].max(-1)  # The last class is "no object".
    centres, halves = boxes[:, :2] * size, boxes[:, 2:] * size / 2
    rows = torch.column_stack([centres - halves, centres + halves, scores, classes])
    return placement.to_original(rows[scores >= threshold].numpy())


def draw(path, rows, names, target):
    image = cv2.cvtColor(vision.read_image(path), cv2.COLOR_RGB2BGR)
    for *box, score, label in rows:
        x1, y1, x2, y2 = (round(float(edge)) for edge in box)
        color = np.random.default_rng(int(label)).integers(80, 256, 3).tolist()
        cv2.rectangle(image, (x1, y1), (x2, y2), color, 2)
        text, corner = f"{names[int(label)]} {score:.0%}", (x1 + 3, y1 + 15)
        cv2.putText(image, text, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, 1, cv2.LINE_AA)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(cv2.imencode(target.suffix, image)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path, help="where the drawn copies go")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a name or a folder")
    parser.add_argument("--size", type=int, default=800)
    parser.add_argument("--threshold", type=float, default=0.8)
    parser.add_argument("--batch-size", type=int, default=2)
    args = parser.parse_args()
    if args.out.resolve().is_relative_to(args.folder.resolve()):
        parser.error("out must lie outside folder, so that no original is overwritten")
    paths = sorted(path for path in args.folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        parser.error(f"{args.folder} holds no images")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = load_detr(args.model).to(device).eval()
    letterbox, normalize = vision.Letterbox(args.size), vision.Normalize()

    def model(batch):
        output = network(normalize(batch)["image"])
        return output.logits, output.pred_boxes

    decode = functools.partial(postprocess, size=args.size, threshold=args.threshold)
    options = {"spec": letterbox.spec, "batch_size": args.batch_size, "device": device}
    with Pipeline(letterbox.preprocess, model, decode, **options) as pipe:
        results = pipe.map(paths)
        for path in tqdm(paths, leave=False, disable=None):
            try:
                rows = next(results)
            except (vision.ImageError, OSError) as error:
                tqdm.write(f"skipped: {error}", sys.stderr)
            else:
                draw(path, rows, network.config.id2label, args.out / path.relative_to(args.folder))
                tqdm.write(f"{path}: {len(rows)} objects")
        print(pipe.stats())


if __name__ == "__main__":
    main()
