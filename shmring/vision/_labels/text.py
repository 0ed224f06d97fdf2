"""A label that a record file holds as text or as a .npy file."""

import io
import json
from typing import Any

import numpy as np


def parse_label(text: bytes | str) -> Any:
    """What a tar's `.cls`, `.json` or `.npy` file holds."""
    if isinstance(text, bytes) and text.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(text))
    return int(text) if text.strip().isdigit() else json.loads(text)
