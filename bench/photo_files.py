"""The sample photographs in other forms. They are written once, into `.bench_cache/`."""

import tarfile

import numpy as np
from data_files import written_once
from sources import PillowRecipe

FFCV_SAMPLES = 2048


def decoded(path):
    from PIL import Image

    return Image.open(path).convert("RGB")


@written_once
def cache_folder(folder):
    """It is filled by the first dataset that is given it."""


@written_once
def photo_tars(folder):
    with tarfile.open(folder / "0.tar", "w", dereference=True) as tar:
        for label, path in enumerate(PillowRecipe().paths):
            (folder / "label").write_text(str(label))
            tar.add(path, f"{label:04}.jpg")
            tar.add(folder / "label", f"{label:04}.cls")
    (folder / "label").unlink()


def write_large_photos(folder, **options):
    """Tiled, since an enlarged photograph would lack the detail that makes decoding slow."""
    from PIL import Image

    tiles = [decoded(path).resize((500, 375)) for path in PillowRecipe().paths]
    rng = np.random.default_rng(0)
    for number in range(16):
        photo = Image.new("RGB", (4000, 3000))
        for place, tile in enumerate(rng.choice(len(tiles), 64)):
            photo.paste(tiles[tile], (place % 8 * 500, place // 8 * 375))
        photo.save(folder / f"{number:02}.jpg", quality=90, **options)


@written_once
def large_photos(folder):
    write_large_photos(folder)


@written_once
def large_photos_with_restarts(folder):
    """One after each row of blocks, as many cameras write them."""
    write_large_photos(folder, restart_marker_rows=1)


@written_once
def ffcv_files(folder):
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    images = [np.asarray(decoded(path)) for path in PillowRecipe().paths]
    samples = [(images[n % len(images)], n % len(images)) for n in range(FFCV_SAMPLES)]
    for mode in ("jpg", "raw"):
        fields = {"image": RGBImageField(write_mode=mode), "label": IntField()}
        writer = DatasetWriter(str(folder / f"{mode}.beton"), fields, 1 << 26, num_workers=1)
        writer.from_indexed_dataset(samples)
