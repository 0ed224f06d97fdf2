"""Each dtype of ml_dtypes keeps its values through each output, or a warning says what stays."""

import contextlib

import numpy as np
import pytest
import torch

from shmring import BatchError, Field, Pipeline, Ring, RingLoader, data
from tests.output.scenarios import gpu_loader

ml_dtypes = pytest.importorskip("ml_dtypes")
pytestmark = [pytest.mark.rest, pytest.mark.filterwarnings("ignore:.*support is experimental")]

ALL = {
    name: np.dtype(kind)
    for name, kind in vars(ml_dtypes).items()
    if isinstance(kind, type) and issubclass(kind, np.generic) and name == kind.__name__
}
FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e5m3fnu", "e8m0fnu")
HELD_BY = {
    "torch": {"bfloat16", "complex32", "bcomplex32", *(f"float8_{name}" for name in FLOAT8)},
    "cupy": {"bfloat16"},
    "numpy": set(),
}
WIDTH = 40_000  # Even one row is a view of its slot.
with np.errstate(invalid="ignore"):  # Each dtype takes what it can of these values.
    SAMPLE = {
        name: (np.arange(WIDTH, dtype="f4") % 13 / 8 + 0.25).astype(ALL[name]) for name in ALL
    }


def assert_kept(found, wanted, library):
    name = wanted.dtype.name
    if name not in HELD_BY[library]:
        assert type(found) is np.ndarray and found.dtype == wanted.dtype, name
    elif library == "cupy":
        found = found.get()
        assert found.dtype == wanted.dtype, name
    else:
        assert found.dtype == getattr(torch, name), name
        found = found.cpu().cfloat().numpy()
    assert np.array_equal(found.astype("complex64"), wanted.astype("complex64")), name


@contextlib.contextmanager
def warning_of_those_left(library):
    if library == "numpy":
        yield
        return
    with pytest.warns(RuntimeWarning, match=f"stays a numpy array.*because {library}") as caught:
        yield
    named = {str(w.message).split()[1] for w in caught if w.category is RuntimeWarning}
    assert named == ALL.keys() - HELD_BY[library]


def assert_loads(library, **options):
    with warning_of_those_left(library), gpu_loader(library, [SAMPLE] * 2, **options) as loader:
        (batch,) = loader
    for name, wanted in SAMPLE.items():
        assert_kept(batch[name], np.stack([wanted] * 2), library)
    return batch


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_batch_keeps_them_on_the_host(library):
    assert_loads(library, device=None)


@pytest.mark.parametrize("pinning", ["register", "stage"])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_batch_keeps_them_on_a_device(cuda, library, pinning):
    batch = assert_loads(library, pinning=pinning)
    assert library == "cupy" or all(batch[name].is_cuda for name in HELD_BY["torch"] & ALL.keys())


def test_pinned_batch_keeps_them(cuda):
    assert assert_loads("torch", pin_memory=True)["bfloat16"].is_pinned()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_rings_item_keeps_them(library):
    item = {name: array.reshape(200, -1).T for name, array in SAMPLE.items()}
    with warning_of_those_left(library), Ring() as ring, ring.reader(output=library) as reader:
        ring.put(item)
        found = reader.read()
    for name, wanted in item.items():
        assert_kept(found[name], wanted, library)


def copy_fields(item, out):
    for name, array in item.items():
        out[name] = array


def assert_serves(library, **options):
    def model(batch):
        for name, wanted in SAMPLE.items():
            assert_kept(batch[name][0], wanted, library)
        return batch

    spec = {name: Field(WIDTH, dtype) for name, dtype in ALL.items()}
    with (
        warning_of_those_left(library),
        Pipeline(copy_fields, model, spec=spec, output=library, num_workers=1, **options) as pipe,
    ):
        (result,) = pipe.submit([SAMPLE]).result()
    for name, wanted in SAMPLE.items():
        assert_kept(result[name], wanted, "torch" if library == "torch" else "numpy")


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_pipelines_items_inputs_and_outputs_keep_them_on_the_host(library):
    assert_serves(library)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_pipelines_items_inputs_and_outputs_keep_them_on_a_device(cuda, library):
    assert_serves(library, device="cuda")


def filled(dtype, value, initial=None):
    class OneRow:
        spec = (Field(2, dtype, initial),)

        def __len__(self):
            return 1

        def fill(self, index, out, rng):
            if value is not None:
                out[0] = value

    with RingLoader(OneRow(), 1, num_workers=0) as loader:
        return next(iter(loader))[0][0].astype("float32").tolist()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("bfloat16", np.float32([1, 96])),
        ("bfloat16", torch.tensor([1, 96], dtype=torch.bfloat16)),
        ("float8_e4m3fn", np.int64([1, 96])),
        ("float8_e5m2", np.array([1, 96], "bfloat16")),
        ("float32", np.array([1, 96], "bfloat16")),
        ("uint8", np.array([1, 96], "float8_e4m3fn")),
    ],
)
def test_field_takes_values_that_it_can_hold(dtype, value):
    assert filled(dtype, value) == [1, 96]
    assert filled(dtype, None, initial=0) == [0, 0]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("bfloat16", np.float32([1, 257])),
        ("float8_e5m2", np.uint8([1, 11])),  # numpy calls this cast safe, and the next.
        ("float8_e4m3fn", np.array([1, 1.9375], "float8_e3m4")),
        ("float8_e4m3fn", np.float32([1, 512])),
        ("int4", np.int8([1, 8])),
        ("float16", np.array([1, 2**20], "bfloat16")),
    ],
)
def test_field_refuses_values_that_it_would_change(dtype, value):
    with pytest.raises(BatchError, match="cannot hold the values given"):
        filled(dtype, value)


def test_samples_of_different_dtypes_keep_their_values():
    samples = [np.array([1.5], "bfloat16"), np.float32([257])]
    with RingLoader(samples, 2, num_workers=0) as loader:
        assert next(iter(loader)).tolist() == [[1.5], [257]]


def test_field_refuses_the_imaginary_part_of_a_half_precision_tensor():
    with pytest.raises(BatchError, match="cannot hold the values given"):
        filled("float32", torch.tensor([1, 1j]).chalf())


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "int4"])
def test_single_values_are_stacked_and_rows_are_padded(name):
    with RingLoader(np.array([1, 2], name), 2, num_workers=0) as loader:
        (stacked,) = loader
    padded = data.pad([np.ones(1, name), np.ones(2, name)])
    assert (stacked.dtype, stacked.tolist()) == (ALL[name], [1, 2])
    assert (padded.dtype, padded.tolist()) == (ALL[name], [[1, 0], [1, 1]])
