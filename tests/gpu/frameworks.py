"""Trains under Lightning and accelerate with each kind of loader, and records what happened.

`python -m tests.gpu.frameworks OUT FRAMEWORK...` writes JSON to OUT. It is a process of its
own because the frameworks are slow to import and keep global state.
"""

import json
import sys
import traceback
from pathlib import Path

import torch

import shmring.torch

LENGTH, BATCH_SIZE, EPOCHS = 24, 4, 2
WIDTH = 50_000


class Ramps(torch.utils.data.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return {"x": torch.linspace(0, index / LENGTH, WIDTH), "index": index}


class Model(torch.nn.Module):
    """It notes each batch, and waits for the device only when asked for its record."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(WIDTH))
        self.seen = []

    def forward(self, batch):
        self.seen.append((batch["index"], batch["x"] + 0))
        return ((batch["x"] * self.weight).mean(1) - 1).square().mean()

    def record(self, loader):
        indices = torch.cat([index for index, _ in self.seen]).tolist()
        rows = torch.cat([rows for _, rows in self.seen])
        wanted = torch.stack([Ramps()[index]["x"] for index in indices])
        record = {
            "indices": indices,
            "right": torch.equal(rows.cpu(), wanted),
            "device": rows.device.type,
            "weight": self.weight.sum().item(),
        }
        if hasattr(loader, "stats"):
            record.update(batches=loader.stats().batches, pinning=loader.stats().pinning)
        return record


def with_lightning(options):
    """`options` are those of shmring's loader. With None, the loader is torch's."""
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=100)

    kind = torch.utils.data.DataLoader if options is None else shmring.torch.DataLoader
    loader = kind(Ramps(), BATCH_SIZE, num_workers=1, **(options or {}))
    module = Module()
    trainer = lightning.Trainer(
        accelerator="cuda",
        devices=1,
        max_epochs=EPOCHS,
        barebones=True,
        # One process needs no search for a cluster, which would start MPI where it is installed.
        plugins=[LightningEnvironment()],
    )
    trainer.fit(module, loader)
    return module.model.record(loader)


def with_accelerate(options):
    from accelerate import Accelerator
    from accelerate.utils import DataLoaderConfiguration

    copies = DataLoaderConfiguration(non_blocking=True)
    accelerator, model = Accelerator(dataloader_config=copies), Model()
    pin_memory = options is not None and "pin_memory" in options
    loader = torch.utils.data.DataLoader(Ramps(), BATCH_SIZE, num_workers=1, pin_memory=pin_memory)
    optimizer = torch.optim.SGD(model.parameters(), lr=100)
    prepared, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if options is not None:
        loader = shmring.torch.adopt(loader, device=options.get("device"))
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(prepared(batch))
            optimizer.step()
    return model.record(loader)


def main(out, *frameworks):
    train = {"lightning": with_lightning, "accelerate": with_accelerate}
    loaders = {"torch": None, "pin_memory": {"pin_memory": True}}
    loaders |= {device: {"device": device} for device in ("cpu", "cuda")}
    records = {}
    for framework in frameworks:
        for name, options in loaders.items():
            try:
                records[f"{framework}, {name}"] = train[framework](options)
            except Exception:
                records[f"{framework}, {name}"] = {"error": traceback.format_exc()}
    Path(out).write_text(json.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
