"""What a program can observe of shmring: its names, arguments, flags, states and batches.

The JSON files beside this one, but for `second.json`, hold these observations of the first release,
c93e081. Never write them anew.
"""

import contextlib
import dataclasses
import hashlib
import importlib
import inspect
import io
import json
import random
import re

import numpy as np

import shmring
from shmring import Field, RingLoader
from shmring._cli.main import main
from tests.loader.resume.support import CASES, build, resume, train

MODULES = ("", ".errors", ".torch", ".vision")
COMMANDS = ("", "bench", "doctor", "preview", "tune")


def parameters(function):
    """Each parameter's name, kind and default."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        if isinstance(parameter.default, sentinel):
            default = repr(object())  # A private marker, whose name is not observable.
        default = default and re.sub(r" at 0x\w+", "", default)
        found.append([parameter.name, parameter.kind.name, default])
    return found


def describe_class(name, cls):
    found = {}
    if dataclasses.is_dataclass(cls):
        found.update({f"{name}.{field.name}": [] for field in dataclasses.fields(cls)})
    for base in cls.__mro__:
        if not base.__module__.startswith("shmring"):
            found[f"{name} is a {base.__name__}"] = []
            continue
        for member in vars(base):
            value = inspect.getattr_static(cls, member)
            if inspect.isfunction(value) and not re.fullmatch("_[^_].*", member):
                found[f"{name}.{member}"] = parameters(value)
            elif not member.startswith("_"):
                found[f"{name}.{member}"] = []
    return found


def names():
    """Every public name and member, with its parameters if it is a function."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"shmring{suffix}")
        for name in module.__all__:
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                found.update(describe_class(full_name, value))
            else:
                found[full_name] = parameters(value)
    with shmring.Pipeline(print, print, spec=(Field((), "i1"),), num_workers=0) as pipe:
        records = [RingLoader([1]).stats(), pipe.stats()]
    records.append(shmring.tune(range(99), 2, seconds=5, num_workers=1, **FIXED_SETTINGS))
    records.append(records[-1].chosen)
    records.append(next(iter(RingLoader(WorkerView(), None, num_workers=1))))
    for record in records:
        found.update(describe_class(type(record).__name__, type(record)))
    return found


FIXED_SETTINGS = {"threads_per_worker": 1, "prefetch": 2, "progress": False}


class WorkerView:
    def __iter__(self):
        yield shmring.get_worker_info()


def flags(commands=COMMANDS):
    found = {}
    for command in commands:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        options = text.getvalue().partition("options:")[2].partition("\n\n")[0]
        found[command] = sorted(set(re.findall(r"(?<![\w-])--?[a-z][-a-z]*", options)))
    return found


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def states(case):
    """Some states of a kind of order, each with a digest of all the batches that follow it."""
    _, moments = train(build(case, 2))
    chosen = [moments[place][1] for place in (3, len(moments) // 2, -4)]
    return [{"state": json.loads(text), "digest": following(case, text)} for text in chosen]


def following(case, text):
    return digest(resume(case, 2, text)[0])


def global_draws():
    return [random.random(), np.random.rand()]


class Drawing:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return np.array([index, *global_draws()])


class DrawingInBulk(Drawing):
    def __getitems__(self, keys):
        shared = random.random()
        return [np.array([key, shared, len(keys)]) for key in keys]


class Filling(Drawing):
    spec = (Field(2, "float64"),)

    def fill(self, index, out, rng):
        out[0] = [index, rng.random()]


class FillingFromGlobals(Filling):
    def fill(self, index, out, rng):
        out[0] = global_draws()


class Reshuffling(Drawing):
    def set_epoch(self, epoch):
        self.order = random.sample(range(len(self)), len(self))

    def __getitem__(self, index):
        return self.order[index]


def mix(samples):
    return np.array(samples) + np.random.rand()


DRAWS = {
    "indexed": (Drawing(), {}),
    "bulk": (DrawingInBulk(), {}),
    "bulk with threads": (DrawingInBulk(), {"threads_per_worker": 3}),
    "collate_fn": (Drawing(), {"collate_fn": mix}),
    "collate_fn with threads": (range(22), {"collate_fn": mix, "threads_per_worker": 3}),
    "fill with threads": (Filling(), {"threads_per_worker": 3}),
    "fill from globals": (FillingFromGlobals(), {}),
    "set_epoch with threads": (Reshuffling(), {"threads_per_worker": 3}),
    "second rank": (Drawing(), {"rank": 1, "world_size": 3}),
}


def draws(case):
    dataset, options = DRAWS[case]
    with RingLoader(dataset, 4, shuffle=True, seed=3, num_workers=2, **options) as loader:
        return digest([[np.asarray(batch).tolist() for batch in loader] for _ in range(3)])


def everything():
    return {
        "names": names(),
        "flags": flags(),
        "states": {case: states(case) for case in CASES},
        "draws": {case: draws(case) for case in DRAWS},
    }
