"""Feed a video to a model that is slower than it. The model always gets the newest frame.

python examples/newest_frame.py VIDEO     a file, a stream's URL, or a camera's number
"""

import argparse
import itertools
import multiprocessing
import time

import cv2
import numpy as np

from shmring import Field, Ring

WIDTH, HEIGHT = 640, 360
SPEC = {
    "frame": Field((HEIGHT, WIDTH, 3), "uint8"),
    "number": Field((), "int64"),
    "time": Field((), "float64"),
}


def capture(source):
    """It creates the ring, so the reader gets an error if this process fails."""
    video = cv2.VideoCapture(int(source) if source.isdigit() else source)
    if not video.isOpened():
        raise SystemExit(f"OpenCV cannot open {source}.")
    period, started = 1 / (video.get(cv2.CAP_PROP_FPS) or 30), time.monotonic()
    name = f"video-{multiprocessing.parent_process().pid}"
    with Ring(name, slots=2, spec=SPEC, overwrite=True) as ring:
        while not ring.readers:
            time.sleep(0.01)
            started = time.monotonic()
        for number in itertools.count():
            time.sleep(max(0, started + number * period - time.monotonic()))  # A file plays too.
            found, frame = video.read()
            if not found:
                break
            with ring.write() as out:
                cv2.resize(frame, (WIDTH, HEIGHT), dst=out["frame"])
                out["number"], out["time"] = number, time.monotonic()


def model(frame, seconds):
    """It stands for a detector: it takes its time, and finds the brightest spot."""
    time.sleep(seconds)
    y, x = np.unravel_index(frame.sum(axis=2).argmax(), (HEIGHT, WIDTH))
    return int(x), int(y)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("video")
    parser.add_argument("--model-seconds", type=float, default=0.1)
    args = parser.parse_args()

    multiprocessing.Process(target=capture, args=(args.video,), daemon=True).start()
    name = f"video-{multiprocessing.current_process().pid}"
    with Ring.attach(name, timeout=10) as ring, ring.reader(latest=True) as frames:
        for item in frames:
            age = time.monotonic() - item["time"]
            spot = model(item["frame"], args.model_seconds)
            print(f"frame {item['number']}, {age * 1e3:.0f} ms old: brightest at {spot}")
        print(f"{frames.dropped} frames were skipped")


if __name__ == "__main__":
    main()
