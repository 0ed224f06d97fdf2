"""Making other libraries' transforms draw from a sample's generator, in the calling thread alone.

They draw from the global generators of torch, `random` and numpy. Seeding those would not do:
threads share them, and the program's own draws would be disturbed. So the draws are redirected.
"""

import contextlib
import functools
import pickle
import random
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

# torch's random functions. Any other uses the global generator, which `GlobalWatch` notices.
_TORCH_DRAWS = frozenset(
    {
        *("rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "randperm"),
        *("bernoulli", "multinomial", "normal", "poisson", "_sample_dirichlet"),
        *("bernoulli_", "exponential_", "normal_", "random_", "uniform_"),
    }
)
_JUST_SEEDED = 624  # Seeding leaves a Mersenne Twister at the end of its block.


class _Sources(threading.local):
    """Where this thread's draws come from. Outside a step, that is the global generators."""

    python: Any = random
    numpy: Any = np.random
    torch: Any = None


_sources = _Sources()


class _RandomModule:
    """What the libraries' modules see as `random`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_sources.python if hasattr(_sources.python, name) else random, name)


class _NumpyModule:
    """What the libraries' modules see as `np`."""

    def __getattr__(self, name: str) -> Any:
        return _sources.numpy if name == "random" else getattr(np, name)


def redirect(package: str, *, numpy: bool) -> None:
    """Replace `random`, and perhaps `np`, in the modules of `package` that have been imported."""
    for name, module in sys.modules.copy().items():
        if module is not None and name.startswith(f"{package}."):
            names = vars(module)
            if _resolve(names.get("random")) is random:
                names["random"] = _RandomModule()
            if numpy and _resolve(names.get("np")) is np:
                names["np"] = _NumpyModule()


def _resolve(value: Any) -> object:
    return value.resolve() if type(value) is types.LazyImportType else value


@contextlib.contextmanager
def drawing_from(rng: np.random.Generator) -> Iterator[None]:
    """In this block, torch and the modules that were given to `redirect` draw from `rng`."""
    torch = sys.modules.get("torch")
    seed, before = int(rng.integers(2**63)), (_sources.python, _sources.numpy, _sources.torch)
    _sources.python, _sources.numpy = random.Random(seed), np.random.RandomState(rng.bit_generator)
    _sources.torch = torch and torch.Generator().manual_seed(seed)
    try:
        with _torch_mode()() if torch else contextlib.nullcontext():
            yield
    finally:
        _sources.python, _sources.numpy, _sources.torch = before


class GlobalWatch:
    """Notices draws from the global generators, but not a loader's other thread seeding them."""

    def __init__(self) -> None:
        self._torch = sys.modules.get("torch")
        self._torch_seed = self._torch and self._torch.initial_seed()
        self._torch_state = self._torch and self._torch.get_rng_state()
        self._positions = _positions()

    def saw_a_draw(self) -> bool:
        pairs = zip(_positions(), self._positions, strict=True)
        if any(now not in (before, _JUST_SEEDED) for now, before in pairs):
            return True
        if not self._torch or self._torch.get_rng_state().equal(self._torch_state):
            return False
        return bool(self._torch.initial_seed() == self._torch_seed)


def _positions() -> list[int | None]:
    """How much `random` and numpy have used of their Mersenne Twister's block."""
    numpy_state: Any = np.random.get_state(legacy=False)
    return [random.getstate()[1][-1], numpy_state["state"].get("pos")]


class SavedDraws:
    """The states of all the generators that a step in this thread may draw from."""

    def __init__(self, rng: np.random.Generator) -> None:
        torch = sys.modules.get("torch")
        self._python, self._numpy = {_sources.python} - {random}, {_sources.numpy} - {np.random}
        self._torch = {_sources.torch} - {None}
        # Where samples load on several threads, the global ones move for other reasons too.
        if threading.current_thread() is threading.main_thread():
            self._python.add(random)
            self._numpy.add(np.random)
            self._torch |= {torch.default_generator} if torch else set()
        self._bits = rng.bit_generator
        self._saved = self._states()

    def have_moved(self) -> bool:
        return self._states() != self._saved

    def restore(self) -> None:
        states = map(pickle.loads, self._saved)
        for generator in self._python:
            generator.setstate(next(states))
        for generator in self._numpy:
            generator.set_state(next(states))
        for generator in self._torch:
            generator.set_state(sys.modules["torch"].from_numpy(next(states)))
        self._bits.state = next(states)

    def _states(self) -> list[bytes]:
        states = [generator.getstate() for generator in self._python]
        states += [generator.get_state(legacy=False) for generator in self._numpy]
        states += [generator.get_state().numpy() for generator in self._torch]
        states.append(self._bits.state)
        return [pickle.dumps(state) for state in states]  # Bytes compare, as arrays do not.


@functools.cache
def _torch_mode() -> Any:
    """A torch function mode, which holds for one thread, that gives each draw a generator."""
    torch = sys.modules["torch"]

    class OwnGenerator(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
        def __torch_function__(
            self, function: Any, classes: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            draws = getattr(function, "__name__", None) in _TORCH_DRAWS
            if draws and kwargs.get("generator") is None:
                kwargs = {**kwargs, "generator": _sources.torch}
            return function(*args, **kwargs)

    return OwnGenerator
