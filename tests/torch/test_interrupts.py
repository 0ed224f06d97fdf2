import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shmring import ShmringError
from shmring.torch import DataLoader
from tests.support import Computed, Numbered, labels
from tests.traps import Interrupt, Trap, interrupt

pytestmark = pytest.mark.rest


# Python drops an exception that strikes while it finalises an object.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_an_interrupt_anywhere_never_shortens_an_epoch_in_silence(on_signal, options):
    on_signal(interrupt)
    trap, children = Trap(), multiprocessing.active_children()
    loader = DataLoader(Numbered(8), 2, **options)
    while True:
        assert labels(loader) == list(range(8)), trap.sprung
        epoch, held = iter(loader), []
        try:
            with trap:
                held.extend(epoch)
        except Interrupt:
            try:
                held.extend(epoch)
            except ShmringError as error:
                assert "interrupted" in str(error), trap.sprung
            else:
                assert len(held) == 4, trap.sprung
        assert labels(held) == list(range(2 * len(held))), trap.sprung
        if not trap.sprung:
            break
    loader.close()
    assert len(trap.tried) > 20 and multiprocessing.active_children() == children


def test_close_is_not_held_up_by_a_sampler_that_blocks():
    entered, may_go = threading.Event(), threading.Event()

    def keys():
        yield from range(2)
        entered.set()
        may_go.wait(60)

    loader = DataLoader(Numbered(), sampler=keys(), num_workers=1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, iter(loader))
        assert entered.wait(30)
        loader.close()
        assert not waiting.done()
        may_go.set()
        assert "closed" in str(waiting.exception())


def test_persistent_workers_outlive_a_samplers_exception_in_iter():
    class FailsOnce:
        passes = 0

        def __iter__(self):
            self.passes += 1
            yield 1 // (self.passes != 2)

    options = {"num_workers": 1, "persistent_workers": True}
    loader = DataLoader(Computed(2, lambda _: os.getpid()), sampler=FailsOnce(), **options)
    first = list(loader)
    with pytest.raises(ZeroDivisionError):
        iter(loader)
    assert list(loader) == first
    loader.close()
