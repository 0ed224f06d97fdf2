"""examples/video_clips.py, on videos that FFmpeg's own encoders write."""

import importlib
from fractions import Fraction

import av
import numpy as np
import pytest

from shmring import RingLoader
from tests.vision.pictures import difference, photograph
from tests.vision.test_examples import EXAMPLES, run

pytestmark = pytest.mark.programs

SCENE = photograph(96, 128)
# The first gives B-frames that refer across a keyframe, which is the hardest case for seeking.
ENCODERS = {
    "open.mp4": ("libx264", {"x264-params": "keyint=8:scenecut=0:b-adapt=0:bframes=2:open-gop=1"}),
    "closed.mov": ("libx264", {"g": "8"}),
    "closed.mkv": ("libx264", {"g": "8"}),
    "vp9.webm": ("libvpx-vp9", {"g": "8", "deadline": "realtime"}),
}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("video_clips")


def write_video(path, frames, first_time=0, rotation=0):
    """With an uneven frame rate, so that a frame's time does not follow from its number."""
    path.parent.mkdir(exist_ok=True)
    codec, options = ENCODERS[path.name]
    with av.open(path, "w") as video:
        stream = video.add_stream(codec, 25, options)
        stream.height, stream.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = first_time + number + number // 7 * 2, Fraction(1, 25)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


def decode_all(path):
    with av.open(path) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


def moving(count):
    return [np.roll(SCENE, 3 * number, axis=1) for number in range(count)]


# An MP4 whose first times are negative has frames that a player decodes and does not show.
@pytest.mark.parametrize(
    ("name", "first_time"), [*((name, 5) for name in ENCODERS), ("open.mp4", 0), ("open.mp4", -3)]
)
def test_a_seek_to_any_frame_gives_what_decoding_from_the_start_does(
    example, tmp_path, name, first_time
):
    path = write_video(tmp_path / name, moving(30), first_time)
    whole, times = decode_all(path), example.frame_times(path)
    assert len(times) == len(whole) == 30 + min(first_time, 0)
    for start in range(len(times)):
        wanted = slice(start, start + 7, 3)
        assert np.array_equal(example.read_frames(path, times[wanted]), whole[wanted])


def test_a_frame_that_is_not_there_is_an_error(example, tmp_path):
    path = write_video(tmp_path / "closed.mkv", moving(10))
    with pytest.raises(ValueError, match=r"closed\.mkv did not give its frame"):
        example.read_frames(path, example.frame_times(path)[:2] + 1)


def test_a_video_that_is_stored_on_its_side_comes_upright(example, tmp_path):
    path = write_video(tmp_path / "closed.mov", [SCENE] * 2, rotation=-90)
    clockwise = SCENE.transpose(1, 0, 2)[:, ::-1]
    assert (
        difference(example.read_frames(path, example.frame_times(path))[0], clockwise).mean() < 15
    )


def test_a_clip_has_the_right_frames_and_each_gets_the_same_draws(example, tmp_path):
    """This process converts frames first, which leaves PyAV threads that a worker lacks."""
    lengths = {"closed.mkv": 30, "open.mp4": 30, "vp9.webm": 5}
    videos = [
        decode_all(write_video(tmp_path / name[:2] / name, moving(count)))
        for name, count in lengths.items()
    ]

    class WithReference(example.Clips):
        """Also augments each frame alone, from a copy of the sample's generator."""

        def fill(self, index, out, rng):
            before, video = rng.bit_generator.state, videos[index]
            for position in range(4):
                out["start"] = start = rng.integers(max(1, len(video) - 9))
                frame = video[min(start + 3 * position, len(video) - 1)]
                out["alone"][position] = self.augment(frame, rng)
                rng.bit_generator.state = before
            super().fill(index, out, rng)

    clips = WithReference(tmp_path, length=4, stride=3, size=48)
    clips.spec |= {"alone": clips.spec["image"], "start": clips.spec["label"]}
    with RingLoader(clips, 3, num_workers=2, seed=0, timeout=30) as loader:
        batches = [batch for _ in range(4) for batch in loader]
    for batch in batches:
        assert np.array_equal(batch["image"], batch["alone"])
        assert batch["label"].tolist() == [0, 1, 2]
        assert not np.array_equal(batch["image"][0, 0], batch["image"][0, 1])
    assert len({int(batch["start"][0]) for batch in batches}) > 1


def test_the_program_gives_normalised_clips(tmp_path):
    for label in ("jump", "run", "walk"):
        write_video(tmp_path / label / "open.mp4", moving(12))
    output = run("video_clips.py", tmp_path, "--frames", 4, "--size", 32, "--batch-size", 2)
    assert "shape (2, 4, 3, 32, 32)" in output and "shape (1, 4, 3, 32, 32)" in output
