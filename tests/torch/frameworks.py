"""Runs the loaders under training frameworks, and records what happened as JSON.

Importing the frameworks takes most of the time, so one launch serves many tests:
`frameworks.py OUT` alone, or under torchrun. Each rank writes OUT/RANK.json.
"""

import functools
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

from shmring import RingLoader
from shmring.torch import DataLoader, RingIterableDataset, adopt
from tests.torch.helpers import in_ring

LENGTH = 21  # Neither two ranks nor the batches divide it.
OUT = Path(sys.argv[1])
# The frameworks' worker_init_fn would otherwise make each worker import them.
multiprocessing.set_forkserver_preload(["__main__", "lightning", "transformers.trainer_utils"])


class Wide(data.Dataset):
    """Samples large enough to be delivered as views of the ring."""

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return {"x": torch.rand(10_000), "index": index, "noise": np.random.rand()}


def mark(batch):
    return {**batch, "marked": torch.ones(1)}


def weights(model):
    return [parameter.double().sum().item() for parameter in model.parameters()]


def lightning():
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(10_000, 1)
            self.seen = {"fit": [], "validate": [], "predict": []}

        def note(self, stage, batch):
            self.seen[stage].append(
                {
                    "indices": batch["index"].tolist(),
                    "ring": in_ring(batch["x"]),
                    "marked": "marked" in batch,
                }
            )
            return self.layer(batch["x"]).square().mean()

        def training_step(self, batch):
            return self.note("fit", batch)

        def validation_step(self, batch):
            self.note("validate", batch)

        def predict_step(self, batch):
            return self.note("predict", batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-5)

        def train_dataloader(self):
            return make(shuffle=True, persistent_workers=True)

    found, ranks = {}, int(os.environ.get("WORLD_SIZE", 1))
    for name, cls, ours in (
        ("torch", data.DataLoader, {}),
        ("ours", DataLoader, {"device": "cpu", "device_transform": mark, "pinning": "stage"}),
    ):
        make = functools.partial(cls, Wide(), 4, num_workers=1, **ours)
        pl.seed_everything(0, workers=True, verbose=False)
        module = Module()
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy="ddp" if ranks > 1 else "auto",
            max_epochs=2,
            barebones=True,
        )
        trainer.fit(module)
        used = trainer.train_dataloader
        trainer.validate(module, make(), verbose=False)
        trainer.predict(module, make())
        found[name] = {"seen": module.seen, "weights": weights(module)}
    found["sampler"] = type(used.sampler).__name__
    found["options"] = [used.device, used.device_transform.__name__, used.pinning]
    return found


def accelerate():
    from accelerate import Accelerator

    accelerator, found = Accelerator(cpu=True), {}
    # With several ranks accelerate copies each batch to "cpu:0", so the ring is noted before that.
    ours = functools.partial(adopt, device_transform=lambda b: {**b, "ring": in_ring(b["x"])})
    for name, change in (("torch", lambda loader: loader), ("ours", ours)):
        torch.manual_seed(0)
        loader = change(accelerator.prepare(data.DataLoader(Wide(), 4, True, num_workers=1)))
        found[name] = [
            [
                {
                    "indices": batch["index"].tolist(),
                    "noise": batch["noise"].tolist(),
                    "ring": batch.get("ring"),
                    "gathered": accelerator.gather_for_metrics(batch["index"]).tolist(),
                }
                for batch in loader
            ]
            for _ in range(2)
        ]
    found["batches"] = loader.stats().batches
    return found


def hugging_face():
    import transformers as hf
    from tokenizers import Tokenizer, models

    vocabulary = {f"w{number}": number for number in range(20)}
    words = Tokenizer(models.WordLevel(vocabulary, "w1"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    texts = [
        {"input_ids": [2 + (n + k) % 18 for k in range(3 + n % 7)], "label": n % 2}
        for n in range(LENGTH)
    ]

    class RingTrainer(hf.Trainer):
        def get_train_dataloader(self):
            self.ring_loader = adopt(super().get_train_dataloader())
            return self.ring_loader

    found = {}
    for name, cls in (("torch", hf.Trainer), ("ours", RingTrainer)):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = hf.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
        model = hf.BertForSequenceClassification(config)
        before = weights(model)
        arguments = hf.TrainingArguments(
            str(OUT / name),
            per_device_train_batch_size=4,
            gradient_accumulation_steps=3,
            num_train_epochs=2,
            dataloader_num_workers=2,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        collator = hf.DataCollatorWithPadding(tokenizer)
        trainer = cls(model, arguments, data_collator=collator, train_dataset=texts)
        trainer.train()
        found[name] = weights(model)
    stats = trainer.ring_loader.stats()
    return found | {"before": before, "samples": stats.samples, "ring_bytes": stats.ring_bytes}


def shards():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    place = {"rank": dist.get_rank(), "world_size": dist.get_world_size(), "seed": 5}
    options = {"shuffle": True, "num_workers": 1, **place}
    sampler = data.DistributedSampler(Wide())
    # With 5 a batch, a rank left with 10 samples would have one step less than the other.
    loaders = {
        "sampler": DataLoader(Wide(), 5, sampler=sampler, num_workers=1),
        "ring": RingLoader(Wide(), 5, **options),
        "dataset": data.DataLoader(RingIterableDataset(Wide(), 5, **options), batch_size=None),
        "unpadded": RingLoader(Wide(), 5, pad_shards=False, **options),
    }
    found = {}
    for name, loader in loaders.items():
        found[name] = {"indices": [], "noise": []}
        for batch in loader:
            if name != "unpadded":
                dist.all_reduce(torch.ones(1))
            found[name]["indices"] += batch["index"].tolist()
            found[name]["noise"] += batch["noise"].tolist()
        dist.barrier()
    return found


if __name__ == "__main__":
    results = {}
    last = shards if "RANK" in os.environ else hugging_face
    for part in (lightning, accelerate, last):
        try:
            results[part.__name__] = part()
        except Exception:
            if "RANK" in os.environ:  # The other rank would wait for this one.
                raise
            results[part.__name__] = {"error": traceback.format_exc()}
    (OUT / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))
    if dist.is_initialized():
        dist.destroy_process_group()
