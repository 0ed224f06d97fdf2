#!/bin/sh
# Runs the gpu tests and the GPU benchmarks from a plain checkout, within nine minutes.
# This finds the packages. bench/gpu.py runs the parts, and gets the arguments.
#
# The `python` on PATH (or $PYTHON) must have numpy and a CUDA build of torch, and may have CuPy,
# Lightning and accelerate. The training benchmark also needs OpenCV and Pillow.
# Other packages that it lacks go into a temporary folder: from the wheels in .whl/ (or $WHEELS) if
# there are any, which needs no network, and otherwise from pip's index.
set -eu

root=$(CDPATH= cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$(command -v python || command -v python3 || echo python)}
wheels=${WHEELS:-$root/.whl}

"$python" - <<'END'
import sys

try:
    import numpy
    import torch
except ImportError as error:
    sys.exit(f"The gpu tests need numpy and torch in {sys.executable}: {error}.")
if not torch.cuda.is_available():
    sys.exit(
        f"No GPU: torch {torch.__version__} in {sys.executable} sees no CUDA device, so nothing "
        "was run. Check nvidia-smi, and that this is a CUDA build of torch."
    )
END

missing() {
    "$python" -c 'import importlib.util, sys
print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))' \
        cloudpickle threadpoolctl tqdm pytest pytest_timeout
}

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
trap 'exit 130' INT TERM
export PYTHONPATH="$root:$site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

install() {
    timeout --foreground 40 "$python" -m pip install --quiet --no-compile --no-cache-dir \
        --disable-pip-version-check --target "$site" "$@" || true
}

needed=$(missing)
if [ -n "$needed" ]; then
    if ls "$wheels"/*.whl >/dev/null 2>&1; then
        install --no-index --no-deps "$wheels"/*.whl
    else
        # shellcheck disable=SC2086
        install $needed
    fi
    needed=$(missing)
    if [ -n "$needed" ]; then
        echo "Could not install: $needed. Put their wheels in $wheels, as CONTRIBUTING.md shows." >&2
        exit 1
    fi
fi

"$python" "$root/bench/gpu.py" "$@"
