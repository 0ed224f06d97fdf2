from shmring.vision._arguments import Array

def decode_jpeg(
    data: bytes, shrink: int, left: int, top: int, target: Array, store: memoryview | None = None, /
) -> tuple[str, str, bool]:
    """Fill `target` with the window at that corner, using and adding checkpoints in `store`.

    Returns libjpeg's damage, its warning, and whether libjpeg had to read the Huffman codes.
    """

def resize_bicubic(source: Array, box: tuple[float, float, float, float], target: Array, /) -> None:
    """As Pillow's `resize` with `BICUBIC` and that `box`."""

def resize_bilinear(source: Array, mirrored: bool, target: Array, /) -> bool:
    """As `cv2.resize` with `INTER_LINEAR`, and then a flip. Returns False if it cannot."""
