"""Compares each capability of the drop-ins with the installed torch, and prints those that differ.

`_compat/torch_gate.py` runs it as a subprocess. Its last line is the result, in JSON.
"""

import collections
import itertools
import json
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data

from shmring._compat import torch as torch_compat
from shmring._compat import torch_gate
from shmring.torch._index_batches import index_batches
from shmring.torch._loader import DataLoader

_TIMEOUT_SECONDS = 60
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")

Pair = collections.namedtuple("Pair", ["first", "second"])


def _draw_globals() -> tuple[float, float, float]:
    return random.random(), np.random.rand(), torch.rand(()).item()


def _describe_worker() -> list[Any]:
    worker = data.get_worker_info()
    fields = {name: getattr(worker, name) for name in dir(worker) if not name.startswith("_")}
    return [value if type(value) is int else type(value).__name__ for value in fields.values()]


class _Indexed(data.Dataset[Any]):
    def __len__(self) -> int:
        return 13

    def __getitem__(self, index: int) -> Any:
        if index == 5:
            raise ZeroDivisionError("an expected failure")
        return index, _draw_globals(), _describe_worker(), vars(self).get("initial_draws", 0)


class _Bulk(_Indexed):
    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [(self[index], len(indices)) for index in indices]


class _Stream(data.IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        worker = data.get_worker_info()
        return ((index, _draw_globals()) for index in range(3 + 4 * (worker.id if worker else 0)))


def _initialize_worker(worker_id: int) -> None:
    if worker := data.get_worker_info():
        vars(worker.dataset)["initial_draws"] = worker_id, *_draw_globals()


def _describe(value: Any) -> Any:
    """A record of a batch that is equal only for the same types, strides and values."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.is_contiguous(), value.tolist()
    if isinstance(value, Mapping):
        return type(value), [(key, _describe(item)) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return type(value), list(map(_describe, value))
    return type(value), repr(value)


def _record_epochs(cls: Any, dataset: Any, options: dict[str, Any], max_batches: int) -> list[Any]:
    """The batches and exceptions of two epochs, and the consumer's draws between them."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    if options.get("num_workers"):
        options = options | {"multiprocessing_context": "fork", "timeout": _TIMEOUT_SECONDS}
    if options.get("generator"):
        options = options | {"generator": torch.Generator().manual_seed(1)}
    loader, record = cls(dataset, **options), []
    for _ in range(2):
        iterator = iter(loader)
        for _ in range(max_batches):
            try:
                record.append(_describe(next(iterator)))
            except StopIteration:
                break
            except ZeroDivisionError:
                record.append(ZeroDivisionError)
            record.append(_draw_globals())
        if not loader.persistent_workers:
            torch_compat.shut_down_workers(iterator)
        record.append(loader.generator and loader.generator.get_state().tolist())
    torch_compat.shut_down_workers(iterator)  # A later fork must not inherit them.
    return [*record, _draw_globals()]


def _compare_loaders(dataset: Any, max_batches: int = 99, **options: Any) -> None:
    expected = _record_epochs(data.DataLoader, dataset, options, max_batches)
    if _record_epochs(DataLoader, dataset, options, max_batches) != expected:
        raise RuntimeError(f"its batches of {type(dataset).__name__} differ with {options}")


def check_loader() -> None:
    modes: list[dict[str, Any]] = [
        {"num_workers": 0},
        {"num_workers": 2, "worker_init_fn": _initialize_worker},
        {"num_workers": 3, "persistent_workers": True, "generator": True, "drop_last": True},
    ]
    for mode in modes:
        _compare_loaders(_Indexed(), batch_size=2, shuffle=True, **mode)
        _compare_loaders(_Bulk(), max_batches=3, batch_size=2, collate_fn=list, **mode)
        _compare_loaders(_Stream(), batch_size=2, **mode)
    for dataset in (_Indexed(), _Stream()):
        _compare_loaders(dataset, batch_size=None, num_workers=2)
    pipe: Any = data.datapipes.iter.IterableWrapper(range(9))  # type: ignore[attr-defined]
    _compare_loaders(pipe.shuffle().sharding_filter(), batch_size=2, num_workers=2)


def check_collation() -> None:
    arrays = [np.arange(6).reshape(2, 3).astype(name) for name in _DTYPES]
    leaves = [*arrays, *map(torch.from_numpy, arrays), *(array[0, 1] for array in arrays), 1, 0.1]
    samples = [
        *leaves,
        *(leaves[:-11], tuple(leaves[:-11]), {"first": 1, "second": 0.1}, Pair(1, arrays[1])),
        *(True, "text", {"nested": [arrays[1], "text", torch.ones(2, dtype=torch.bfloat16)]}),
    ]
    rows = [sample for sample in samples for _ in range(2)]
    _compare_loaders(rows, batch_size=2, num_workers=1)
    _compare_loaders(
        rows, batch_size=2, num_workers=1, collate_fn=lambda batch: data.default_collate(batch)
    )
    table = data.TensorDataset(torch.arange(300.0).reshape(100, 3), torch.arange(100))
    for dataset in (np.arange(300.0).reshape(100, 3), table, data.Subset(table, range(99, 0, -1))):
        for worker_count in (0, 1):
            _compare_loaders(dataset, batch_size=64, num_workers=worker_count)


def check_samplers() -> None:
    def record_draws(iterate: Callable[[Any], Any], *case: Any) -> list[Any]:
        length, order, drop_last = case
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1)
        sampler = {
            "sequential": data.SequentialSampler(range(length)),
            "global": data.RandomSampler(range(length)),
            "generator": data.RandomSampler(range(length), generator=generator),
        }[order]
        batches: Any = itertools.chain(iterate(data.BatchSampler(sampler, 64, drop_last)), [[]])
        return [
            (list(batch), generator.get_state().tolist(), torch.rand(()).item())
            for batch in batches
        ]

    for case in itertools.product(
        (128, 1000), ("sequential", "global", "generator"), (False, True)
    ):
        if record_draws(lambda sampler: index_batches(sampler, 1), *case) != record_draws(
            iter, *case
        ):
            raise RuntimeError(f"its {case[1]} sampler gives other indices")


def main() -> None:
    warnings.simplefilter("ignore")
    checks = {"loader": check_loader, "collation": check_collation, "samplers": check_samplers}
    gates = torch_gate.LOADER, torch_gate.COLLATION, torch_gate.SAMPLERS
    differences = {}
    for (capability, check), checked_gate in zip(checks.items(), gates, strict=True):
        # Only that capability is on, so that another's difference is not blamed on it.
        for gate in gates:
            gate.incompatibility = "" if gate in (checked_gate, torch_gate.LOADER) else "unchecked"
        torch_gate.differences = {name: "unchecked" for name in checks if name != capability}
        try:
            check()
        except Exception as error:
            differences[capability] = f"{error}".strip().rpartition("\n")[2] or repr(error)
    print(f"\n{json.dumps(differences)}", flush=True)


if __name__ == "__main__":
    main()
