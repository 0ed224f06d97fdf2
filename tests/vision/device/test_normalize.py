import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch

from shmring.vision import Normalize

pytestmark = pytest.mark.rest

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 6, 9, 3), np.uint8)
IMAGES[3] = 77
PLANAR = IMAGES.transpose(0, 3, 1, 2) / 255
CENTRED = PLANAR - PLANAR.mean((1, 2, 3), keepdims=True)
MEAN, STD = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
CASES = [
    ({}, (PLANAR - MEAN) / STD),
    ({"mean": 0, "std": 1}, PLANAR),
    ({"per_image": True}, CENTRED / np.maximum(CENTRED.std((1, 2, 3), keepdims=True), 1e-6)),
]
# The device routes run here on host arrays, with numpy in CuPy's place.
ROUTES = {
    "numpy": lambda normalize: normalize(IMAGES),
    "torch": lambda normalize: normalize(torch.from_numpy(IMAGES)).numpy(),
    "torch device": lambda normalize: normalize._with_torch(
        torch, torch.from_numpy(IMAGES)
    ).numpy(),
    "cupy device": lambda normalize: normalize._with_arrays(np, IMAGES),
}


@pytest.mark.parametrize(("options", "expected"), CASES)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 2e-3), (np.float32, 1e-4), (torch.float64, 1e-9)]
)
def test_every_route_gives_contiguous_nchw_in_the_dtype(options, expected, route, dtype, error):
    result = ROUTES[route](Normalize(dtype=dtype, **options))
    assert result.dtype.name in str(dtype) and result.flags.c_contiguous
    assert result.shape == expected.shape and np.abs(result - expected).max() < error


@pytest.mark.parametrize(("options", "expected"), CASES)
@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("channels_last", [False, True])
def test_each_frame_of_a_clip_is_converted_as_an_image(options, expected, convert, channels_last):
    order = np.array([[0, 1, 2], [3, 2, 0]])
    result = Normalize(channels_last=channels_last, **options)(convert(IMAGES[order]))
    assert type(result) is type(convert(order)) and result.shape == (2, 3, 3, 6, 9)
    result = np.asarray(result)
    assert np.abs(result - expected[order]).max() < 1e-4
    assert (np.moveaxis(result, 2, -1) if channels_last else result).flags.c_contiguous


def test_masks_and_other_fields_are_left_alone():
    others = {"masks": IMAGES[..., 0], "depth": PLANAR[:, 0], "normals": IMAGES, "txt": ["a"] * 4}
    result = Normalize()({"image": IMAGES, **others})
    assert result["image"].dtype == np.float32
    assert all(result[key] is value for key, value in others.items())


def test_bfloat16_is_for_torch():
    normalize = Normalize(dtype=torch.bfloat16)
    result = normalize(torch.from_numpy(IMAGES))
    assert result.dtype == torch.bfloat16
    assert np.abs(result.float().numpy() - CASES[0][1]).max() < 0.01
    with pytest.raises(TypeError, match="torch"):
        normalize(IMAGES)


def test_the_result_stays_on_the_tensors_device():
    result = Normalize()(torch.from_numpy(IMAGES).to("meta"))
    assert (result.device.type, result.shape) == ("meta", (4, 3, 6, 9))


def test_the_batch_keeps_its_structure_and_is_not_changed():
    normalize, labels, Pair = Normalize(), object(), namedtuple("Pair", "labels pictures")
    for batch, key, call in (
        ((IMAGES, labels), 0, normalize),
        ([IMAGES, labels], 0, normalize),
        ({"image": IMAGES, 1: labels}, "image", normalize),
        ({"left": IMAGES, 1: labels}, "left", Normalize(field="left")),
    ):
        result = call(batch)
        assert type(result) is type(batch) and result[1] is labels
        assert result[key].shape == (4, 3, 6, 9) and batch[key] is IMAGES
    assert Normalize(field="pictures")(Pair(labels, IMAGES)).pictures.shape == (4, 3, 6, 9)


def test_a_kept_result_never_changes_and_a_dropped_one_is_used_again():
    normalize, blank = Normalize(), np.zeros_like(IMAGES)
    kept = [normalize(IMAGES)[1:], normalize(torch.from_numpy(IMAGES)).detach()[1:]]
    assert len({normalize(blank).ctypes.data for _ in range(5)}) == 1
    for result in kept:
        assert np.abs(np.asarray(result) - CASES[0][1][1:]).max() < 1e-5
    assert len(pickle.dumps(normalize)) < IMAGES.size * 4


def test_strided_and_empty_batches_are_converted():
    assert np.abs(Normalize(0, 1)(IMAGES[:, :, ::-2, ::-1]) - PLANAR[:, ::-1, :, ::-2]).max() < 1e-6
    assert Normalize()(IMAGES[:0]).shape == (0, 3, 6, 9)
    assert Normalize()(IMAGES[None][:0]).shape == (0, 4, 3, 6, 9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Normalize((124, 116, 104), (58, 57, 57)), "Divide both by 255"),
        (lambda: Normalize(0.5, 0), "positive"),
        (lambda: Normalize(0.5), "both"),
        (lambda: Normalize(dtype="int8"), "float16"),
        (lambda: Normalize()(PLANAR), "uint8 images"),
        (lambda: Normalize()(IMAGES[None, None]), "or clips"),
        (lambda: Normalize(field=1)((IMAGES, IMAGES[..., 0])), r"shape \(4, 6, 9\)"),
        (lambda: Normalize()({"x": IMAGES}), "field="),
    ],
)
def test_wrong_settings_and_batches_are_refused(call, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize(("options", "expected"), CASES)
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_gpu_gives_the_same_values(options, expected, library):
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if library == "torch":
        result = Normalize(**options)(torch.from_numpy(IMAGES).cuda()).cpu().numpy()
    else:
        result = Normalize(**options)(pytest.importorskip("cupy").asarray(IMAGES)).get()
    assert np.abs(result - expected).max() < 1e-5
