"""Delivers JAX arrays, on a device or a sharding.

JAX may read a host array long after `device_put` returns, and on a CPU it may keep using that
memory. So it is given leased views. JAX itself holds the views that it keeps using, and we
hold all of a batch's views until its arrays are ready.
"""

import contextlib
import importlib.util
import re
import sys
import time
from typing import Any

import numpy as np
lazy import jax

from shmring._batch import lossless
from shmring._batch.header import Array, ArraySpec
from shmring._engine.producer import Output, Take
from shmring._engine.records import PendingBatch
from shmring._os import cpython, forks
from shmring._output.dtypes import converts_to
from shmring._output.host import host_arrays
from shmring._output.transform import Transform
from shmring._warnings import warn_caller
from shmring.errors import BatchError, DeviceError

_DEVICE_NAME = re.compile(r"(cpu|cuda|gpu|tpu)(?::([0-9]+))?")


class JaxOutput(Output, forks.Owner):
    """JAX is not touched before the first batch, so that workers can still be forked."""

    def __init__(self, device: Any, transform: Transform | None) -> None:
        if not sys.modules.get("jax") and importlib.util.find_spec("jax") is None:
            raise ImportError('output="jax" needs JAX, which is not installed: pip install jax')
        is_name = isinstance(device, str) and _DEVICE_NAME.fullmatch(device)
        if not (device is None or is_name or _is_device_or_sharding(device)):
            raise TypeError(
                f'With output="jax", device cannot be {device!r:.80}. Pass a jax.Device, a '
                'jax.sharding.Sharding, or a name such as "cuda:0".'
            )
        self._device, self._transform = device, transform
        self._under_way: list[tuple[Any, Array]] = []  # Each array, and the view it is made from.
        self._has_warned = False
        super().__init__()

    def next(self, take: Take) -> PendingBatch | None:
        self.reset()
        batch = take(True)
        if batch is None or batch.header is None or batch.slot is None:
            return batch
        started, header = time.monotonic(), batch.header
        try:
            memory = self._ring.lease(batch.slot, header.nbytes)
            specs = [s._replace(torch_dtype=None) if _moves(s) else s for s in header.arrays]
            views = zip(header.arrays, host_arrays(specs, memory, "numpy", views=True), strict=True)
            arrays = [self._send(spec, view) if _moves(spec) else view for spec, view in views]
            batch.value = header.assemble(memory, arrays)
            if self._transform is not None:
                batch.value = self._transform(batch.value, batch)
        except Exception as error:
            batch.fail(error)
        self._meter.copied(started, ended := time.monotonic())
        self._meter.waited_for_copy(ended - started)
        return batch

    def reset(self) -> None:
        for array, _ in self._under_way:
            # The user may have donated it. If its transfer has failed, their use of it says so.
            with contextlib.suppress(RuntimeError):
                array.block_until_ready()
        self._under_way = []

    def close(self) -> None:
        self.reset()

    def after_fork(self) -> None:
        cpython.keep_forever(self._under_way)  # Freeing them would call JAX.

    def _send(self, spec: ArraySpec, view: Array) -> Any:
        if isinstance(self._device, str):
            self._device = _find_device(self._device)
        if spec.torch_dtype is not None:
            view = view.view(jax.numpy.dtype(spec.torch_dtype))
        view = self._as_dtype(view, jax.dtypes.canonicalize_dtype(view.dtype.newbyteorder("=")))
        if isinstance(self._device, jax.sharding.Sharding):
            array = jax.make_array_from_process_local_data(self._device, view)
        else:
            array = jax.device_put(view, self._device)
        self._under_way.append((array, view))
        return array

    def _as_dtype(self, view: Array, dtype: np.dtype[Any]) -> Array:
        """Unless `jax_enable_x64` is set, JAX would cut 64 bits to 32 without a word."""
        if (same := lossless.convert(view, dtype)) is not None:
            return same
        cure = 'Convert it in the dataset, or call jax.config.update("jax_enable_x64", True).'
        with np.errstate(over="ignore"):
            rounded = view.astype(dtype)
        if dtype.kind in "iu" or (np.isinf(rounded) != np.isinf(view)).any():
            raise BatchError(f"A {view.dtype} field has values beyond JAX's {dtype}. {cure}")
        if not self._has_warned:
            self._has_warned = True
            warn_caller(f"A {view.dtype} field is rounded to JAX's {dtype}. {cure}")
        return rounded


def _moves(spec: ArraySpec) -> bool:
    return spec.role == "field" and converts_to("jax", spec)


def _is_device_or_sharding(device: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(device, (jax.Device, jax.sharding.Sharding))


def _find_device(name: str) -> Any:
    platform, _, index = name.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError) as error:
        raise DeviceError(f"JAX has no device {name!r}. It has {jax.local_devices()}.") from error
