"""Every layout of TIFF reads right, or is refused."""

import io
import itertools

import numpy as np
import pytest
import tifffile

from shmring.vision import ImageError, read_image
from tests.vision.pictures import difference, photograph

pytestmark = pytest.mark.rest

PHOTO = photograph(40, 56) / 255
EXTRA_BAND = np.tile(np.linspace(0.2, 1, 56), (40, 1))[..., None]
STORAGE = [
    {},
    {"compression": "zlib", "rowsperstrip": 16},
    {"compression": "lzma"},
    {"byteorder": ">", "rowsperstrip": 16},
    {"tile": (16, 16), "compression": "zlib"},
    {"bigtiff": True},
]


def tiff_and_picture(photometric, dtype, extra, planar, **storage):
    colours = PHOTO if photometric in ("rgb", "separated") else PHOTO[..., :1]
    picture = np.broadcast_to(colours, PHOTO.shape)
    bands = 1 - colours if photometric in ("miniswhite", "separated") else colours
    if photometric == "separated":
        bands = np.dstack([bands, np.zeros_like(EXTRA_BAND)])
    if extra:
        bands = np.dstack([bands * (EXTRA_BAND if extra == "assocalpha" else 1), EXTRA_BAND])
        storage["extrasamples"] = [extra]
    if extra in ("assocalpha", "unassalpha"):
        picture = picture * EXTRA_BAND + 1 - EXTRA_BAND
    if dtype != "float32":
        bands = (bands * np.iinfo(dtype).max).round()
    if planar and bands.shape[2] > 1:
        bands, storage["planarconfig"] = bands.transpose(2, 0, 1), "separate"
    stream = io.BytesIO()
    tifffile.imwrite(stream, bands.squeeze().astype(dtype), photometric=photometric, **storage)
    return stream.getvalue(), picture * 255


@pytest.mark.parametrize("photometric", ["rgb", "minisblack", "miniswhite", "separated"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_no_layout_gives_wrong_pixels(photometric, dtype):
    wrong = []
    extras = [None, "unspecified", "assocalpha", "unassalpha"]
    for extra, planar, storage in itertools.product(extras, [False, True], STORAGE):
        data, picture = tiff_and_picture(photometric, dtype, extra, planar, **storage)
        try:
            image = read_image(data)
        except ImageError:
            continue
        if difference(image, picture).max() > 2.5:
            wrong.append((extra, planar, storage))
    assert wrong == []


@pytest.mark.parametrize("storage", STORAGE, ids=str)
@pytest.mark.parametrize(
    "layout",
    [
        ("rgb", "uint8", None, False),
        ("rgb", "uint8", None, True),
        ("rgb", "uint16", None, True),
        ("rgb", "uint8", "unspecified", False),
        ("rgb", "uint16", "unspecified", False),
        ("minisblack", "uint16", None, False),
        ("separated", "uint16", None, False),
    ],
    ids=str,
)
def test_ordinary_layouts_are_read(layout, storage):
    data, picture = tiff_and_picture(*layout, **storage)
    assert difference(read_image(data), picture).max() <= 1.5


def test_a_big_endian_bigtiff_is_read():
    data, picture = tiff_and_picture("rgb", "uint8", None, False, bigtiff=True, byteorder=">")
    assert difference(read_image(data), picture).max() <= 1


def test_zero_may_be_white_at_sixteen_bits():
    data, picture = tiff_and_picture("miniswhite", "uint16", None, False)
    assert difference(read_image(data), picture).max() <= 1


@pytest.mark.parametrize("orientation", range(2, 9))
def test_every_decoder_turns_a_tiff_upright(orientation):
    tag = [(274, "H", 1, orientation)]
    layouts = [("rgb", "uint8", None, False), ("rgb", "uint16", None, True)]
    layouts += [("minisblack", "uint8", "unassalpha", False), ("rgb", "uint16", None, False)]
    for layout, storage in itertools.product(layouts, STORAGE[:5]):
        data, picture = tiff_and_picture(*layout, extratags=tag, **storage)
        picture = picture.transpose(1, 0, 2) if orientation > 4 else picture
        axes = {2: 1, 3: (0, 1), 4: 0, 5: (), 6: 1, 7: (0, 1), 8: 0}[orientation]
        assert difference(read_image(data), np.flip(picture, axes)).max() <= 2.5, (layout, storage)


def test_bands_without_colours_are_refused_with_the_cause():
    stream = io.BytesIO()
    bands = np.zeros((8, 8, 5), np.uint16)
    tifffile.imwrite(stream, bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(ImageError, match="5 grey bands"):
        read_image(stream.getvalue())
