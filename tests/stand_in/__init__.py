"""A stand-in for the CUDA runtime, under a real CUDA build of torch. It is no GPU.

torch's own streams, events, allocators, copies and graphs run as they would on two devices.
`cudart.c` takes their calls, `bridge.py` gives those to the model in tests/output/runtime.py, and
`kernels.py` computes on the host. None of it says anything of speed, or of what a driver does.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

library = None  # cudart.c, in a process that has called `install`.


def install():
    """Put the stand-in under torch, for the rest of this process."""
    global library
    assert "torch" not in sys.modules, "torch has already found the real runtime."
    # This hides any real GPU. With such a name, torch asks the runtime for the count, and not NVML.
    os.environ["CUDA_VISIBLE_DEVICES"] = "MIG-none"
    sys.modules["cupy"] = None  # The real one cannot use the stand-in.
    library = _build()
    from tests.stand_in import bridge, kernels

    bridge.connect()
    kernels.replace()


def python():
    """The command that starts a Python with the same CUDA as this one."""
    return [sys.executable, "-m", __name__] if library else [sys.executable]


def _build():
    headers = Path(importlib.util.find_spec("torch").origin).parents[1] / "nvidia/cu13/include"
    if not (headers / "driver_types.h").exists():
        sys.exit(f"The stand-in needs pip's CUDA 13 build of torch, which brings {headers}.")
    with tempfile.TemporaryDirectory() as folder:
        # NVIDIA's headers include this one, which comes only with their compiler.
        Path(folder, "crt").mkdir()
        Path(folder, "crt/host_defines.h").touch()
        source, built = Path(__file__).with_name("cudart.c"), Path(folder, "stand_in.so")
        # Under the driver's name, so that torch also finds its few calls of the driver here.
        options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{folder}", f"-I{headers}"]
        subprocess.run(["gcc", *options, source, "-o", built], check=True)
        return ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)
