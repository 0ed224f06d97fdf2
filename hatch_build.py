"""Builds shmring.vision's C extension and bundles libjpeg-turbo, on Linux and if it can."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent
DECODE, LIBJPEG_LICENCES = ROOT / "shmring/vision/_decode", ROOT / "licenses/libjpeg-turbo"
# With the stable ABI, one build serves every later Python that has a GIL.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


def compile_extension(folder, more_flags=()):
    """Returns the files that it made: the extension, and the library that this finds beside it."""
    suffix = ".abi3.so" if STABLE_ABI else sysconfig.get_config_var("EXT_SUFFIX")
    extension = folder / f"_native{suffix}"
    compiler, flags, link_flags = (
        shlex.split(os.environ.get(name, default))
        for name, default in {"CC": "cc", "CFLAGS": "", "LDFLAGS": ""}.items()
    )
    # Fused multiplication and addition would round the resize's weights differently from Pillow.
    flags += ["-O3", "-ffp-contract=off", "-shared", "-fPIC", "-fvisibility=hidden", *more_flags]
    flags += ["-fno-math-errno", f"-I{sysconfig.get_path('include')}", "-Wl,-rpath,$ORIGIN"]
    if STABLE_ABI:
        flags.append("-DPy_LIMITED_API=0x030B0000")  # The first version that has buffers.
    sources = sorted(DECODE.glob("c/*.c"))
    command = [*compiler, *flags, *sources, *link_flags, "-ljpeg", "-lm", "-o", extension]
    # With --trace the linker lists the files that it reads. Older ones say "-ljpeg (FILE)".
    built = subprocess.run([*command, "-Wl,--trace"], check=True, capture_output=True, text=True)
    found = re.search(r"^(?:-ljpeg \()?(.*/libjpeg\.so)\)?$", built.stdout, re.MULTILINE)
    if found is None:
        raise FileNotFoundError(f"libjpeg.so is not among the linker's files:\n{built.stdout}")
    return [extension, bundle(Path(found[1]), extension)]


def bundle(library, extension):
    """Copy libjpeg beside the extension, under a name that only the extension asks for.

    Once a library is loaded, it serves everything in the process that asks for its name. The new
    name is as long as the old one, so that both files can be changed in place.
    """
    content = library.read_bytes()
    name = re.search(rb"\0libjpeg\.so\.(\d+)\0", content)
    if name is None:
        raise FileNotFoundError(f"{library} does not call itself libjpeg.so.NUMBER.")
    copy = extension.with_name(f"libjpeg_{name[1].decode()}.so")
    new_name = f"\0{copy.name}\0".encode()
    copy.write_bytes(content.replace(name[0], new_name))
    extension.write_bytes(extension.read_bytes().replace(name[0], new_name))
    return copy


class ExtensionHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory()
        if sys.platform != "linux":
            return
        try:
            files = compile_extension(Path(self._scratch.name))
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            self.app.display_warning(f"The C extension was not built, so OpenCV decodes.\n{reason}")
            return
        build_data["extra_metadata"][str(LIBJPEG_LICENCES)] = LIBJPEG_LICENCES.name
        if version == "editable":
            for old in DECODE.glob("*.so"):
                old.unlink()  # It is not overwritten, since a running program may have it open.
            for file in files:
                shutil.copy(file, DECODE)
        else:
            folder = DECODE.relative_to(ROOT)
            build_data["force_include"] |= {str(file): str(folder / file.name) for file in files}
            build_data.update(pure_python=False, infer_tag=True)
            if STABLE_ABI:
                build_data["tag"] = f"cp315-abi3-linux_{os.uname().machine}"

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()
