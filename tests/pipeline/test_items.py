import errno
from pathlib import Path

import numpy as np
import pytest
import torch

from shmring import Field, vision
from shmring._slots.channel import Channel
from tests.pipeline.stages import Watched, doubled, fill, frame, make
from tests.vision.pictures import save

pytestmark = pytest.mark.core


def from_frame(item, out):
    assert (item == item.flat[0]).all()
    return fill(int(item.flat[0]), out)


def echo(item, out):
    fill(0, out)
    return item


def context(row, context):
    return context


@pytest.mark.parametrize("workers", [0, 2])
def test_a_buffer_may_be_reused_once_submit_returns(workers):
    model, buffer, futures = Watched(shut=True), frame(0), []
    with make(from_frame, model, num_workers=workers) as pipe:
        for value in range(60):
            buffer[...] = value
            futures.append(pipe.submit([buffer]))
        model.open.set()
        assert [future.result()[0] for future in futures] == doubled(range(60))


def test_a_stream_may_reuse_its_buffer_and_memory_stays_bounded():
    def camera(count):
        buffer = frame(0)
        for value in range(count):
            buffer[...] = value % 256
            yield buffer

    with make(from_frame) as pipe:
        assert pipe.submit(camera(9)).result() == doubled(range(9))
        assert list(pipe.map(camera(600))) == doubled(n % 256 for n in range(600))
        assert len(pipe._service.requests.arena.segment.view) < 100 * frame(0).nbytes


def test_frames_and_encoded_images_are_not_sent_in_messages(monkeypatch):
    sizes, send = [], Channel.send
    monkeypatch.setattr(Channel, "send", lambda c, data: (sizes.append(len(data)), send(c, data)))
    big = frame(3, 500)
    with make(lambda item, out: fill(1, out)) as pipe:
        items = [big, big[::2, ::-1], {"in": (big, 1)}, big.tobytes(), torch.from_numpy(big)]
        assert pipe.submit(items).result() == [2] * 5
    assert sizes and max(sizes) < 2000


def test_items_arrive_as_they_were_submitted():
    noise = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
    arrays = [noise, noise[::-1, :, 1], noise.T, noise.astype(">f4"), noise[:0], noise[0, 0]]
    data = noise.tobytes()
    plain = [Path("a b.jpg"), "name", b"", b"few", data, bytearray(data), None, 1.5, {"k": [1]}]
    tensor = torch.arange(12.0).view(3, 4).bfloat16().T
    with make(echo, postprocess=context) as pipe:
        for sent, got in zip(arrays, pipe.submit(arrays).result(), strict=True):
            assert got.dtype == sent.dtype and np.array_equal(got, sent) and got.flags.writeable
        got = pipe.submit(plain).result()
        assert got == plain and list(map(type, got)) == list(map(type, plain))
        assert pipe.submit([memoryview(data)]).result() == [data]
        assert torch.equal(pipe.submit([tensor]).result()[0], tensor)


def test_a_mutable_item_is_read_when_it_is_submitted():
    item = [1]
    with make(echo, postprocess=context, max_wait=60) as pipe:
        future = pipe.submit([item])
        item.append(2)
    assert future.result() == [[1]]


def test_preprocess_may_write_to_its_frame():
    def brighten(item, out):
        item += 1
        return from_frame(item, out)

    with make(brighten) as pipe:
        assert pipe.submit(map(frame, range(9))).result() == doubled(range(1, 10))


def test_a_frame_that_preprocess_keeps_never_changes():
    kept = []

    def remember(item, out):
        kept.append(item[5:])
        fill(0, out)
        return [int(view.max()) for view in kept]

    with make(remember, postprocess=context, num_workers=1) as pipe:
        for value in range(5):
            assert pipe.submit([frame(value)]).result() == [list(range(value + 1))]


def test_a_read_only_context_arrives_writable():
    with make(lambda n, out: np.frombuffer(bytes(fill(n, out)), "u1"), postprocess=context) as pipe:
        assert pipe.submit([8]).result()[0].flags.writeable


def test_a_context_that_preprocess_reuses_is_each_items_own():
    shared = {}

    def preprocess(item, out):
        shared["item"] = fill(item, out)
        return shared

    with make(preprocess, postprocess=context) as pipe:
        assert pipe.submit(range(8)).result() == [{"item": n} for n in range(8)]


def test_an_error_about_read_only_files_does_not_run_preprocess_again():
    calls = []

    def preprocess(item, out):
        calls.append(item.shape)
        raise OSError(errno.EROFS, "Read-only file system")

    with make(preprocess, num_workers=0) as pipe:
        assert isinstance(pipe.submit([frame(1, 500)]).exception(), OSError)
    assert calls == [(500, 500, 3)]


def test_letterbox_maps_a_box_back_for_paths_bytes_and_frames(tmp_path):
    image = np.zeros((200, 400, 3), np.uint8)
    image[40:120, 100:300] = 255
    save(tmp_path / "a.png", image)
    letterbox = vision.Letterbox(100)
    assert letterbox.spec == {"image": Field((100, 100, 3), "uint8")}

    def model(batch):
        spots = (np.argwhere(picture[..., 0] > 200) for picture in batch["image"])
        return np.array([[[*s.min(0)[::-1], *(s.max(0)[::-1] + 1)]] for s in spots])

    def postprocess(boxes, placement):
        return placement.to_original(boxes).tolist()

    with make(letterbox.preprocess, model, postprocess, spec=letterbox.spec) as pipe:
        items = [tmp_path / "a.png", (tmp_path / "a.png").read_bytes(), image]
        assert pipe.submit(items).result() == [[[100, 40, 300, 120]]] * 3
