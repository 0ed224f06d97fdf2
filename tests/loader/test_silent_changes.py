import numpy as np
import pytest

from shmring import RingLoader
from shmring.torch import DataLoader
from tests.engine.support import run
from tests.support import Filled, Numbered

pytestmark = pytest.mark.core


@pytest.mark.parametrize("kind", [RingLoader, DataLoader])
def test_a_batch_that_the_loaders_own_workers_inherit_never_changes(kind):
    class Mixes(Numbered):
        partner = np.zeros((1, 1, 1))

        def __getitem__(self, index):
            return super().__getitem__(index)[0], float(self.partner[0, 0, 0])

    dataset = Mixes()
    loader = kind(dataset, 4, num_workers=2)
    for images, _ in loader:
        dataset.partner = images
    if kind is RingLoader:
        loader.restart()
    seen = set()
    for images, partners in loader:
        dataset.partner = images
        seen.update(partners.tolist())
    loader.close()
    assert seen == {36}


@pytest.mark.parametrize("workers", [0, 1])
def test_torch_is_seeded_when_a_sample_is_the_first_to_import_it(tmp_path, workers):
    top = """
        class Draws:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                import torch
                return float(torch.rand(()))
    """
    main = f"""
        for _ in range(2):
            say(*RingLoader(Draws(), 2, seed=0, num_workers={workers}))
            import torch
    """
    late, early = run(tmp_path, main, top=top)
    assert late == early


def test_a_subclasss_getitem_is_not_passed_over_for_the_inherited_fill():
    class Both(Filled, Numbered):
        fill = Filled.fill

    class Remapped(Both):
        def __getitem__(self, index):
            return index + 1000

    assert next(iter(RingLoader(Remapped(), 2, num_workers=0))).tolist() == [1000, 1001]
    assert next(iter(RingLoader(Both(), 2, num_workers=0)))[1].tolist() == [0, 1]


def test_pad_shards_refuses_none_which_would_turn_it_off():
    with pytest.raises(ValueError, match="pad_shards must be one of True, False, not None"):
        RingLoader(range(4), pad_shards=None)


def test_a_shuffled_loader_without_rank_warns_once_under_torchrun(tmp_path):
    main = """
        import warnings
        os.environ["WORLD_SIZE"] = "8"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            RingLoader(range(4))
            RingLoader(range(4), shuffle=True, rank=0, world_size=1, seed=0)
            say(len(caught))
            for _ in range(2):
                RingLoader(range(4), shuffle=True)
        say(len(caught), caught[0].filename == __file__, "8 ranks" in str(caught[0].message))
    """
    assert run(tmp_path, main) == ["0", "1 True True"]
