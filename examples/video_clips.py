"""Load augmented clips from a folder of videos per class. PyAV decodes them: pip install av

    python examples/video_clips.py DATA/train

All the frames of a clip get the same crop, flip and colours.
"""

import argparse
import itertools
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from tqdm import tqdm

from shmring import Field, RingLoader, vision

SUFFIXES = (".mp4", ".mov", ".mkv", ".webm")


def frame_times(path):
    """Each frame's timestamp. They are read, not computed, since a frame rate may vary."""
    with av.open(path) as video:
        packets = video.demux(video=0)  # nothing is decoded
        return np.sort([p.pts for p in packets if p.pts is not None and not p.is_discard])


def decode_from(video, time):
    """The video's frames, from a keyframe that is not after `time`."""
    stream = video.streams.video[0]
    stream.thread_count = 1  # the workers already use every CPU
    # Where frames are stored out of order, a seek may land too late. Then aim earlier.
    for seconds_earlier in (0, 1, 60):
        video.seek(int(time) - int(seconds_earlier / stream.time_base), stream=stream)
        frames = video.decode(stream)
        if (first := next(frames, None)) and first.pts <= time:
            return itertools.chain([first], frames)
    return []


def read_frames(path, times):
    """The frames with these timestamps, as T x H x W x 3."""
    # PyAV's shared converter hangs in a forked worker if the parent process has used it.
    converter, frames = VideoReformatter(), []
    with av.open(path) as video:
        for frame in decode_from(video, times[0]):
            if frame.pts == times[len(frames)]:
                pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                # A phone stores upright video on its side, and notes the angle.
                frames.append(np.rot90(pixels, frame.rotation // 90))
            if len(frames) == len(times):
                return np.stack(frames)
    raise ValueError(f"{path} did not give its frame at timestamp {times[len(frames)]}.")


class Clips:
    """One clip from a random place in each video: `length` frames, `stride` apart."""

    def __init__(self, folder, length, stride, size):
        self.paths = sorted(p for p in Path(folder).glob("*/*") if p.suffix.lower() in SUFFIXES)
        if not self.paths:
            raise FileNotFoundError(f"No subfolder of {folder} has a video in {SUFFIXES}.")
        self.classes = sorted({path.parent.name for path in self.paths})
        self.times = [frame_times(path) for path in tqdm(self.paths, "indexing", disable=None)]
        self.offsets = np.arange(length) * stride
        self.augment = vision.Compose(
            [
                vision.RandomResizedCrop(size, scale=(0.3, 1)),
                vision.HorizontalFlip(),
                vision.ColorJitter(0.2, 0.2, 0.2),
            ]
        )
        self.spec = {"image": Field((length, size, size, 3), "uint8"), "label": Field((), "int64")}

    def __len__(self):
        return len(self.paths)

    def fill(self, index, out, rng):
        path, times = self.paths[index], self.times[index]
        start = rng.integers(max(1, len(times) - self.offsets[-1]))
        # A video that is too short repeats its last frame, which is decoded only once.
        wanted, order = np.unique(
            times.take(start + self.offsets, mode="clip"), return_inverse=True
        )
        self.augment(read_frames(path, wanted)[order], rng, out=out["image"])
        out["label"] = self.classes.index(path.parent.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a folder of videos per class")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--stride", type=int, default=4)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()

    clips = Clips(args.folder, args.frames, args.stride, args.size)
    normalize = vision.Normalize()  # gives N x T x 3 x H x W
    with RingLoader(clips, args.batch_size, shuffle=True, device_transform=normalize) as loader:
        for batch in loader:
            print(f"clips of shape {batch['image'].shape}, labels {batch['label'].tolist()}")


if __name__ == "__main__":
    main()
