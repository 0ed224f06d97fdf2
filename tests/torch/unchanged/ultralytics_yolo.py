"""Three epochs of three batches. The last is without mosaics, for which the workers restart."""

import os

import record
import torch
from ultralytics import YOLO, settings
from ultralytics.data import utils

settings.update({"sync": False})
utils.check_font = lambda *_: None  # It would download one.


def train():
    model, losses, boxes = YOLO("yolo11n.yaml"), [], []

    def use_workers(trainer):
        trainer.args.workers = 2  # On a CPU it would take none.

    def note(trainer):
        losses.append(trainer.loss.item())

    def count_boxes(trainer):
        preprocess = trainer.preprocess_batch
        trainer.preprocess_batch = lambda b: boxes.append(len(b["cls"])) or preprocess(b)

    model.add_callback("on_pretrain_routine_start", use_workers)
    model.add_callback("on_train_start", count_boxes)
    model.add_callback("on_train_batch_end", note)
    options = {"epochs": 3, "close_mosaic": 1, "imgsz": 64, "batch": 4, "nbs": 4, "device": "cpu"}
    quiet = {"val": False, "plots": False, "amp": False, "verbose": False}
    model.train(data="../boxes/data.yaml", project=os.getcwd(), **options, **quiet)
    assert min(boxes[:6]) > 4 >= max(boxes[6:]), boxes  # Each image has one.
    return {"losses": losses, "weights": record.digest(model.trainer.model.parameters())}


if __name__ == "__main__":
    torch.set_num_threads(1)
    record.save(**train())
