import pytest

pytest.importorskip("torch")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith("tests/torch/"):
            item.add_marker(pytest.mark.filterwarnings("ignore:This DataLoader will create"))


@pytest.fixture(autouse=True)
def _end_torchs_workers(monkeypatch):
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as Iterator

    from tests.torch import helpers

    def reset(self, *arguments, original=Iterator._reset, **options):
        helpers.torch_iterators.append(self)
        original(self, *arguments, **options)

    monkeypatch.setattr(Iterator, "_reset", reset)
    yield
    helpers.shut_down_torch()
