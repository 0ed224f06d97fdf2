"""Tiny datasets, and runs of them under Lightning and accelerate, for test_framework_resume.py."""

import random
import tempfile
from pathlib import Path

import pytest
import torch

from shmring import get_worker_info
from shmring.torch import RingIterableDataset

lightning, accelerate = pytest.importorskip("lightning"), pytest.importorskip("accelerate")

EPOCHS, STEPS = 3, 3
DATA = torch.arange(2 * STEPS)


class Stream:
    """Has no length, and never gives a number twice, so only its state can resume it."""

    def __init__(self):
        self.passes = self.given = 0

    def __iter__(self):
        info = get_worker_info()
        while self.given < 2 * STEPS:
            self.given += 1
            yield 1000 * (info.id if info else 0) + 100 * self.passes + self.given
        self.passes, self.given = self.passes + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class SizedStream(Stream):
    def __len__(self):
        return 2 * STEPS


class Reshuffling:
    """What it holds depends on every call of `set_epoch` so far."""

    def __init__(self):
        self.values = DATA.tolist()

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]

    def set_epoch(self, epoch):
        random.shuffle(self.values)


def reshuffling():
    return shuffled(data=Reshuffling())


def sampled_with_state():
    return RingIterableDataset(range(1000), 2, sampler=SizedStream(), seed=5, num_workers=0)


def shuffled(cls=RingIterableDataset, data=DATA, **options):
    return cls(data, 2, **{"shuffle": True, "seed": 5, "num_workers": 0} | options)


def streamed(stream=Stream, workers=0):
    return RingIterableDataset(stream(), 2, seed=5, num_workers=workers)


def sampled():
    sampler = torch.utils.data.DistributedSampler(DATA, num_replicas=1, rank=0)
    return RingIterableDataset(DATA, 2, sampler=sampler, seed=5, num_workers=0)


def wrapped(make=shuffled, cls=torch.utils.data.DataLoader):
    return cls(make(), batch_size=None)


def stateful(make=shuffled):
    return wrapped(make, pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader)


def new_folder():
    """In the working directory, which each test has to itself."""
    return Path(tempfile.mkdtemp(dir=".")).absolute()


def plain_run(make):
    """`[epoch, batch]` for each step of the documented loop."""
    steps = []
    with make() as loader:
        for epoch in range(EPOCHS):
            loader.set_epoch(epoch)
            steps += [[epoch, batch.tolist()] for batch in loader]
    return steps


class Model(lightning.LightningModule):
    """Records its steps, and saves a checkpoint in each of the `hooks`."""

    def __init__(self, hooks):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.steps, self.saved = [], []
        self.folder, self.hooks = new_folder(), hooks

    def training_step(self, batch):
        rows = [part.tolist() for part in batch] if isinstance(batch, list) else batch.tolist()
        self.steps.append([self.current_epoch, rows])
        return self.weight * 2

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)

    def save(self, hook):
        if hook in self.hooks and not self.trainer.sanity_checking:
            path = self.folder / f"{hook}-{len(self.saved)}.ckpt"
            self.trainer.save_checkpoint(path)
            self.saved.append((path, len(self.steps)))

    def on_train_epoch_start(self):
        self.save("epoch_start")

    def on_train_batch_start(self, *_):
        self.save("step_start")

    def on_train_batch_end(self, *_):
        self.save("step_end")

    def on_validation_end(self):
        self.save("validation_end")

    def on_train_epoch_end(self):
        self.save("epoch_end")


class Data(lightning.LightningDataModule):
    """Keeps the state of a dataset that Lightning cannot see inside its DataLoader."""

    def __init__(self, make):
        super().__init__()
        self.loader = wrapped(make)

    def train_dataloader(self):
        return self.loader

    def state_dict(self):
        return self.loader.dataset.state_dict()

    def load_state_dict(self, state):
        self.loader.dataset.load_state_dict(state)


class Reloaded(lightning.LightningDataModule):
    def train_dataloader(self):
        return shuffled()


def fit(loader, hooks=(), checkpoint=None, validate=False, **options):
    model = Model(hooks)
    trainer = lightning.Trainer(
        **{"max_epochs": EPOCHS, "limit_val_batches": int(validate)} | options,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    validation = shuffled() if validate else None
    trainer.fit(model, loader, validation, ckpt_path=checkpoint)
    return model


class Inside:
    def __init__(self):
        self.loader = shuffled()

    def __iter__(self):
        yield from self.loader


def prepare(make, **configuration):
    if configuration.get("use_stateful_dataloader"):
        pytest.importorskip("torchdata")
    config = accelerate.DataLoaderConfiguration(**configuration)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    dataset = make()
    if not config.use_stateful_dataloader:
        accelerator.register_for_checkpointing(dataset)
    loader = accelerator.prepare(torch.utils.data.DataLoader(dataset, batch_size=None))
    return accelerator, dataset, loader


def resumed_accelerate(done):
    with shuffled() as dataset:
        batches = iter(dataset)
        for _ in range(done):
            next(batches, None)
        state = dataset.state_dict()
    _, dataset, loader = prepare(shuffled)
    dataset.load_state_dict(state)
    return loader
