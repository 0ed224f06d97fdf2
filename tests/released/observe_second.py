"""What the second release, f2f2c14, added to what a program can observe.

`second.json` holds these observations of that release. Never write it anew.
"""

import importlib
import inspect
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import shmring
from shmring import RingLoader, data
from tests.loader.resume.support import (
    CASES,
    Augmented,
    ByEpoch,
    Items,
    Rewinding,
    StatefulItems,
    train,
)
from tests.released import observe


def names():
    found = observe.names()
    for name in (module := importlib.import_module("shmring.data")).__all__:
        value, full_name = getattr(module, name), f"shmring.data.{name}"
        if inspect.isclass(value):
            found.update(observe.describe_class(full_name, value))
        else:
            found[full_name] = observe.parameters(value)
    with shmring.Ring() as ring, ring.reader() as reader, shmring.torch.patch() as patch:
        for record in reader, patch:
            found.update(observe.describe_class(type(record).__name__, type(record)))
    return found


def flags():
    return observe.flags((*observe.COMMANDS, "index", "run"))


def mix():
    return data.Mix([Augmented(7), data.Mix([Augmented(5), Augmented(3)], [1, 2])], [3, 2], 11)


ORDERS = CASES | {
    "block_shuffle": lambda: (Augmented(21), {"shuffle": data.BlockShuffle(3, 2)}),
    "mix": lambda: (mix(), {"shuffle": True}),
    "items_limited": lambda: (Items(ByEpoch()), {"batches_per_epoch": 7}),
    "items_rewinding_limited": lambda: (StatefulItems(Rewinding()), {"batches_per_epoch": 7}),
}


def build(case, seed):
    dataset, options = ORDERS[case]()
    size = 1 if "batch_sampler" in options else 4
    return RingLoader(dataset, size, num_workers=2, seed=seed, **options)


def following(case, state):
    """A digest of all the batches that follow a state."""
    loader = build(case, seed=99)
    loader.load_state_dict(state)
    return observe.digest(train(loader, state["epoch"])[0])


def states(case):
    _, moments = train(build(case, seed=7))
    chosen = [json.loads(moments[place][1]) for place in (0, len(moments) // 2, -3)]
    return [{"state": state, "digest": following(case, state)} for state in chosen]


def token_windows():
    with tempfile.TemporaryDirectory() as folder:
        np.arange(500, dtype=np.uint16).tofile(Path(folder, "a.bin"))
        np.save(Path(folder, "b.npy"), np.arange(1000, 1300))
        raw = data.Tokens(Path(folder, "a.bin"), 17, dtype="uint16", stride=16)
        mixed = data.Mix([raw, data.Tokens(Path(folder, "b.npy"), 17)], [0.7, 0.3], 40)
        with RingLoader(mixed, 4, shuffle=data.BlockShuffle(1), seed=3, num_workers=2) as loader:
            return [[batch.tolist() for batch in loader] for _ in range(3)]


def padded():
    texts = [{"ids": list(range(n)), "weights": [0.5] * n, "number": n} for n in range(1, 12)]
    pad = partial(data.pad, value={"ids": -100}, multiple=4)
    with RingLoader(texts, 4, shuffle=True, seed=3, collate_fn=pad, num_workers=2) as loader:
        return [[(str(x.dtype), x.tolist()) for x in batch.values()] for batch in loader]


DRAWS = {"token windows": token_windows, "padded": padded}


def everything():
    return {
        "names": names(),
        "flags": flags(),
        "states": {case: states(case) for case in ORDERS},
        "draws": {case: observe.digest(draw()) for case, draw in DRAWS.items()},
    }
