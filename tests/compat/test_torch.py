"""One test for each thing that shmring needs of torch's private names.

When a release of torch breaks one, mend the function of that name in shmring/_compat/torch.py.
"""

import ast
import inspect
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from torch.utils import data

from shmring._compat import torch as torch_compat
from tests.torch.helpers import ROOT

pytestmark = pytest.mark.rest


def test_set_worker_info():
    def child():
        torch_compat.set_worker_info(id=1, num_workers=2, seed=3, dataset="d")
        info = data.get_worker_info()
        assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "d")

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_worker_info_and_restore_worker_info():
    assert torch_compat.worker_info() is None
    try:
        torch_compat.set_worker_info(id=1, num_workers=2, seed=3, dataset="d")
        assert torch_compat.worker_info() is data.get_worker_info() is not None
    finally:
        torch_compat.restore_worker_info(None)
    assert data.get_worker_info() is None


def test_only_forwards_getitems():
    class Batching(list):
        def __getitems__(self, keys):
            return [self[key] for key in keys]

    def around(inner):
        return data.StackDataset(data.Subset(inner, [0]), [2])

    assert torch_compat.only_forwards_getitems(around([1]))
    assert not torch_compat.only_forwards_getitems(around(Batching([1])))


def test_collate_hooks(monkeypatch):
    table, stock = torch_compat.collate_hooks()
    assert table[torch.Tensor] is stock
    monkeypatch.setitem(table, torch.Tensor, lambda batch, collate_fn_map: "ours")
    assert data.default_collate([torch.ones(1)]) == "ours"


def test_stock_collate_functions():
    assert torch_compat.stock_collate_functions().items() <= torch_compat.collate_hooks()[0].items()


def test_probe(monkeypatch):
    torch_compat.probe("loader")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.10.0"))
    with pytest.raises(RuntimeError, match=r"at least 2\.11"):
        torch_compat.probe("loader")


def test_find_unknown_option(monkeypatch):
    monkeypatch.setattr(torch_compat, "_list_unknown_options", lambda: ["in_order"])
    assert torch_compat.find_unknown_option(data.DataLoader([0])) is None
    assert torch_compat.find_unknown_option(data.DataLoader([0], in_order=False)) == "in_order"


def test_shut_down_workers():
    iterator = iter(data.DataLoader([0], num_workers=1))
    torch_compat.shut_down_workers(iterator)
    assert not any(worker.is_alive() for worker in iterator._workers)


def draw_with_seed(_):
    return data.get_worker_info().seed, np.random.rand()


def test_numpy_seed():
    ((seed, drawn),) = data.DataLoader([0], num_workers=1, collate_fn=draw_with_seed)
    assert np.random.RandomState(torch_compat.numpy_seed(seed, 0)).rand() == drawn


def test_wrap_exception_and_unwrap_exception():
    try:
        raise ValueError("text")
    except ValueError:
        wrapped, text = pickle.loads(pickle.dumps(torch_compat.wrap_exception("there", "More.")))
    assert text.endswith("ValueError: text\nMore.")
    with pytest.raises(ValueError, match=r"(?s)Caught ValueError there.*text\nMore"):
        raise torch_compat.unwrap_exception(wrapped)


def test_pin_batch():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    assert torch_compat.pin_batch({"a": Pinnable()}) == {"a": "pinned"}


def test_profiler_check():
    profiling = torch_compat.profiler_check()
    with torch.autograd.profiler.profile():
        assert profiling()
    assert not profiling()


def test_draws():
    generator = torch.Generator().manual_seed(1)
    loader = data.DataLoader([5, 6, 7], 2, generator=generator)
    draws = torch_compat.Draws(loader)
    expected = torch.empty((), dtype=torch.int64).random_(generator=generator.manual_seed(1))
    assert (draws.base_seed, draws.rank, draws.world_size) == (expected.item(), 0, 1)
    assert draws.dataset is loader.dataset and draws.index_sampler is loader.batch_sampler
    assert (draws.batched, draws.pins, draws.datapipe_seed) == (True, False, None)
    assert next(draws.indices) == [0, 1]
    draws.reset(loader)
    assert list(draws.indices) == [[0, 1], [2]]


def test_loader_hooks_and_iterator_hooks():
    calls = []

    class Iterator(torch_compat.IteratorHooks):
        def __next__(self):
            raise StopIteration

        def _rewind(self, loader):
            calls.append("rewind")

    class Loader(torch_compat.LoaderHooks, data.DataLoader):
        def _begin(self):
            calls.append("begin")
            return Iterator()

    loader = Loader([1], num_workers=1, persistent_workers=True)
    assert iter(loader) is iter(loader)
    assert calls == ["begin", "rewind"]


def test_attributes():
    loader = data.DataLoader([1], num_workers=1, persistent_workers=True)
    fresh = dict(vars(loader))
    list(loader)
    assert torch_compat.attributes(loader) == fresh != vars(loader)


def test_kept_iterator_and_keep_iterator():
    loader = data.DataLoader([1], num_workers=1, persistent_workers=True)
    first = iter(loader)
    assert torch_compat.kept_iterator(loader) is first
    torch_compat.keep_iterator(loader, None)
    assert iter(loader) is not first


def test_is_stand_in_sampler():
    assert torch_compat.is_stand_in_sampler(data.DataLoader(data.ChainDataset([])).sampler)
    assert not torch_compat.is_stand_in_sampler(data.DataLoader([1]).sampler)


def test_time_torchs_iterators(monkeypatch):
    base, timed = data.dataloader._BaseDataLoaderIter, []
    for name in ("__init__", "__next__"):  # So that they are put back.
        monkeypatch.setattr(base, name, getattr(base, name))
    torch_compat.time_torchs_iterators(lambda loader: lambda asked: timed.append(loader))
    loader = data.DataLoader([1, 2])
    assert list(loader) == [1, 2] and timed == [loader, loader]


def test_makes_own_iterator():
    loader = data.DataLoader([1])
    assert not torch_compat.makes_own_iterator(loader)
    loader.iterator = iter(loader)
    assert torch_compat.makes_own_iterator(loader)


def test_warn_of_length():
    class Stream(data.IterableDataset):
        def __len__(self):
            return 2

        def __iter__(self):
            return iter("abc")

    loader = data.DataLoader(Stream())
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="reported to be 2.* but 3 samples"):
        torch_compat.Draws(loader).warn_of_length(3)


def test_watch_loaders():
    declined, loader = [], data.DataLoader([1], num_workers=1)
    answers = [None, iter("ours")]
    watcher = torch_compat.LoaderWatcher(lambda _: answers.pop(), lambda *a: declined.append(a))
    torch_compat.watch_loaders(watcher)
    try:
        assert "".join(loader) == "ours" and list(loader) == [1]
    finally:
        torch_compat.watch_loaders(None)
    assert list(loader) == [1] and declined == [(loader, True)]


def test_replaced_worker_code(monkeypatch):
    assert torch_compat.replaced_worker_code() is None
    monkeypatch.setattr(data._utils.worker, "_worker_loop", lambda: None)
    assert torch_compat.replaced_worker_code() == "worker loop"


def test_every_function_is_tested_here():
    functions = inspect.getmembers(torch_compat, inspect.isfunction)
    names = {name for name, value in functions if value.__module__ == torch_compat.__name__}
    tests = " ".join(name for name in globals() if name.startswith("test_"))
    public = {name for name in names if not name.startswith("_")}
    assert [name for name in public if name not in tests] == []


def test_no_other_module_names_a_private_part_of_torch():
    found = []
    for path in (ROOT / "shmring").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Attribute) and "(" not in ast.unparse(node):
                names = [ast.unparse(node)]
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [module + alias.name for alias in node.names]
            for first, *rest in (name.split(".") for name in names):
                if first == "torch" and any(p[:1] == "_" and p[:2] != "__" for p in rest):
                    found.append(path.parent.name)
    assert set(found) <= {"_compat"}
