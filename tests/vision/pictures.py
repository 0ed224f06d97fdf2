"""Pictures for the tests, and ways to find things in them."""

import io

import numpy as np
from PIL import Image

from shmring.vision import ImageList


def photograph(height, width, seed=0):
    """Smooth colour with some grain."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(30, 226, (6, 6, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return (smooth + rng.integers(-6, 7, smooth.shape)).astype(np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, **options)
    return path


def encode(image, kind, **options):
    stream = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        stream, kind, **options
    )
    return stream.getvalue()


def difference(one, other):
    one, other = np.asarray(one, float), np.asarray(other, float)
    assert one.shape == other.shape
    return np.abs(one - other)


def filled(dataset, index=0, seed=0):
    """A sample through `fill`, into rows that hold an older batch's garbage."""
    rng = np.random.default_rng(seed)
    spec = dataset.spec(rng) if callable(dataset.spec) else dataset.spec
    fields = spec if isinstance(spec, dict) else dict(enumerate(spec))
    out = {
        name: np.full(field.shape, 101 if field.initial is None else field.initial, field.dtype)
        for name, field in fields.items()
    }
    dataset.fill(index, out, rng)
    return out


def transformed(path, transforms, seed=0):
    return filled(ImageList([(path, 0)], transforms), seed=seed)[0]


def paint_detection_set(root, count=8):
    rng = np.random.default_rng(0)
    (root / "labels").mkdir()
    for index in range(count):
        height, width = rng.integers(100, 200, 2)
        image, rows = np.zeros((height, width, 3), np.uint8), []
        for label in range(1 + index % 3):
            x, y = rng.integers(0, 50, 2)
            w, h = rng.integers(25, 50, 2)
            image[y : y + h, x : x + w, label] = 255
            shares = (x + w / 2) / width, (y + h / 2) / height, w / width, h / height
            rows.append(f"{label} " + " ".join(f"{share:.8f}" for share in shares) + "\n")
        save(root / "images" / f"{index}.png", image)
        (root / "labels" / f"{index}.txt").write_text("".join(rows))
    return root


def paint_bounds(image, channel):
    ys, xs = np.nonzero(image[..., channel] > 140)
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) if len(xs) else None
