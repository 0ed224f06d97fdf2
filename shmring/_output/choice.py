"""Checks `output`, `device`, `device_transform` and `pinning`, and picks the output.

The code for CUDA and for JAX is imported only by programs that ask for it.
"""

import importlib.util
import re
import sys
from typing import Any

from shmring._arguments import choice
from shmring._engine.producer import Output
from shmring._output.backend import Backend
from shmring._output.host import ArrayKind, HostOutput
from shmring._output.transform import TransformArgument, transform_from
from shmring.errors import DeviceError
lazy from shmring._output.cuda import CudaOutput
lazy from shmring._output.cupy_backend import CupyBackend
lazy from shmring._output.jax_output import JaxOutput
lazy from shmring._output.pinned import PinnedOutput
lazy from shmring._output.torch_backend import TorchBackend

PIPELINE_OUTPUTS = ("auto", "numpy", "torch", "cupy")
OUTPUTS = (*PIPELINE_OUTPUTS, "jax")
PINNINGS = ("auto", "register", "stage")


def choose_output(
    output: str,
    device: Any,
    device_transform: TransformArgument,
    pinning: str,
    pin_memory: bool = False,
) -> Output:
    """`output` is one of `OUTPUTS`, or "keep" for the kinds of array the worker had.

    `pin_memory` asks for page-locked tensors on the host, and means nothing with a CUDA device.
    Creating an output checks its arguments and starts nothing.
    """
    transform = transform_from(device_transform)
    choice("pinning", pinning, PINNINGS)
    if output == "jax":
        return JaxOutput(device, transform)
    if (backend := choose_backend(output, device)) is not None:
        return CudaOutput(backend, transform, pinning, only_tensors=output == "keep")
    kind = host_kind(output, device)
    if pin_memory and kind != "numpy":
        return PinnedOutput(kind, transform)
    return HostOutput(kind, transform)


def host_kind(output: Any, device: Any) -> ArrayKind:
    """The kind of array for a batch that stays on the host."""
    kind: ArrayKind = "torch" if output == "auto" and device is not None else output
    if kind == "torch" and not (sys.modules.get("torch") or importlib.util.find_spec("torch")):
        raise ImportError(
            f"output={output!r} with device={device!r} gives torch tensors, but torch is not "
            'installed. Install shmring[torch], or pass output="numpy".'
        )
    return kind


def choose_backend(output: str, device: Any) -> Backend | None:
    """The backend for a CUDA device, or None for the host. CuPy needs no `device` to mean CUDA."""
    if device is None and output != "cupy":
        return None
    kind, index = _parse("cuda" if device is None else device)
    if kind == "cpu":
        if output == "cupy":
            raise ValueError(
                'CuPy arrays cannot be on device="cpu". Pass device="cuda", or output="numpy".'
            )
        return None
    if output == "numpy":
        raise ValueError(
            f'numpy arrays cannot be on device={device!r}. Pass output="torch" or "cupy", or '
            "no device."
        )
    return CupyBackend(index) if output == "cupy" else TorchBackend(index)


def _parse(device: Any) -> tuple[str, int | None]:
    library, name = type(device).__module__.partition(".")[0], device
    if library == "cupy" and hasattr(device, "id"):
        name = f"cuda:{device.id}"
    elif type(device) is int:
        name = f"cuda:{device}"
    elif library == "torch" and type(device).__name__ == "device":
        name = str(device)
    advice = 'Pass "cpu", "cuda", "cuda:N", a CUDA index, or a torch or CuPy device.'
    if library in ("jax", "jaxlib"):
        advice = 'For a JAX device or sharding, pass output="jax".'
    if not isinstance(name, str):
        raise TypeError(f"device cannot be {device!r:.80}. {advice}")
    if match := re.fullmatch(r"(cpu|cuda)(?::([0-9]+))?", name):
        return match[1], None if match[2] is None else int(match[2])
    if re.fullmatch(r"(mps|xpu|xla|hpu|mtia|npu|meta)(:[0-9]+)?", name):
        raise DeviceError(
            f"shmring delivers to the CPU and to CUDA, not to device={name!r}. Leave device out, "
            "and move each batch yourself."
        )
    raise ValueError(f"device cannot be {device!r:.80}. {advice}")
