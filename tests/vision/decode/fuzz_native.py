"""Feeds the extension damaged JPEGs and odd shapes: `fuzz_native.py FOLDER ROUNDS [SEED]`.

FOLDER holds a build of the extension. test_native.py runs this under AddressSanitizer.
"""

import io
import random
import sys

import numpy as np
from PIL import Image


def seeds(rng):
    """Each file, with its width, height and channels."""
    for mode in ("RGB", "L", "CMYK"):
        for options in ({}, {"progressive": True}, {"restart_marker_blocks": 2}):
            for subsampling in (0, 1, 2):
                size, stream = (rng.randrange(1, 90), rng.randrange(1, 90)), io.BytesIO()
                noise = Image.frombytes(mode, size, rng.randbytes(size[0] * size[1] * len(mode)))
                noise.save(stream, "JPEG", subsampling=subsampling, **options)
                yield stream.getvalue(), *size, 4 if mode == "CMYK" else 3


def damaged(data, rng):
    data = bytearray(data)
    frame = max(data.find(b"\xff\xc0"), data.find(b"\xff\xc2"))
    for _ in range(rng.randrange(4)):
        place = rng.choice([rng.randrange(len(data)), frame + rng.randrange(7, 20)]) % len(data)
        # The high bytes of the size stay, or most rounds would wait for gigabytes.
        if place not in (frame + 5, frame + 7):
            data[place] = rng.choice([0, 1, 0xFF, 0x11, 0x41, 0x22, 0xD9, rng.randrange(256)])
    cut = rng.choice([len(data), len(data), rng.randrange(len(data))])
    return bytes(data[:cut]) + rng.choice([b"", b"\xff\xd9"])


def main(folder, rounds, seed=0):
    sys.path.insert(0, folder)
    import _native

    rng, read = random.Random(int(seed)), 0
    files = list(seeds(rng))
    store = np.array([*rng.sample(range(1 << 62), 2), 8000, *[0] * 997], np.uint64).data
    for _ in range(int(rounds)):
        data, width, height, channels = rng.choice(files)
        shrink = rng.choice([1, 1, 2, 4, 8])
        width, height = -(-width // shrink) + rng.choice([0, 0, 0, 1]), -(-height // shrink)
        left, top = rng.randrange(width), rng.randrange(height)
        shape = rng.randint(1, height - top), rng.randint(1, width - left), channels
        target = np.empty(shape, "B")
        damage, *_ = _native.decode_jpeg(damaged(data, rng), shrink, left, top, target, store)
        read += not damage

        source, target = (np.zeros((rng.randint(1, 40), rng.randint(1, 40), 3), "B") for _ in "st")
        (y0, y1), (x0, x1) = (
            sorted(rng.choice([0, side, rng.uniform(0, side)]) for _ in "ab")
            for side in source.shape[:2]
        )
        _native.resize_bilinear(source[::-1], rng.random() < 0.5, target)
        if x1 - x0 > 1e-4 and y1 - y0 > 1e-4:
            _native.resize_bicubic(source[::-1], (x0, y0, x1, y1), target)
    print(f"{read} of {rounds} were read")


if __name__ == "__main__":
    main(*sys.argv[1:])
