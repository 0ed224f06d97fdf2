"""Which decoder reads a TIFF rightly. Each of them misreads some layouts without an error."""

from dataclasses import dataclass
from typing import Literal

from shmring.vision._decode.pillow import tiff_tags
from shmring.vision._errors import UnreadableError

# "opencv colour" is OpenCV asked for 8-bit colour, and not for the samples as they are stored.
Decoder = Literal["opencv", "opencv colour", "pillow"]

_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 256, 257, 258, 259, 262
_ORIENTATION, _SAMPLES, _PLANAR, _TILE_WIDTH = 274, 277, 284, 322
_EXTRA_SAMPLES, _SAMPLE_FORMAT = 338, 339
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2
_COLOUR_BANDS = frozendict({_RGB: 3, _CMYK: 4, _YCBCR: 3, _LAB: 3})
# None, three of fax, LZW, JPEG, two of Deflate, and PackBits.
_OPENCV_COMPRESSIONS = (1, 2, 3, 4, 5, 7, 8, 32946, 32773)


@dataclass(frozen=True)
class Tiff:
    """The layout of a file's first page."""

    width: int
    height: int
    orientation: int
    bits: int
    bands: int
    photometric: int
    compression: int
    planar: bool
    tiled: bool
    unsigned: bool
    # What the first band after the colours is, if the file says.
    extra: int | None

    @classmethod
    def parse(cls, data: object) -> Tiff:
        tags = tiff_tags(data)

        def first(tag: int, default: int) -> int:
            value = tags.get(tag, default)
            return int(value[0] if isinstance(value, tuple | bytes) else value)

        bands = first(_SAMPLES, 1)
        return cls(
            width=first(_WIDTH, 0),
            height=first(_HEIGHT, 0),
            orientation=first(_ORIENTATION, 1),
            bits=first(_BITS, 1),
            bands=bands,
            photometric=first(_PHOTOMETRIC, _RGB if bands > 2 else _BLACK_IS_ZERO),
            compression=first(_COMPRESSION, 1),
            planar=bands > 1 and first(_PLANAR, 1) == 2,
            tiled=_TILE_WIDTH in tags,
            unsigned=first(_SAMPLE_FORMAT, 1) == 1,
            extra=first(_EXTRA_SAMPLES, 0) if tags.get(_EXTRA_SAMPLES) else None,
        )

    def is_stack(self, data: object) -> bool:
        """Whether a second page has the size of the first. A smaller one is only an overview."""
        second = tiff_tags(data, page=1)
        return (second.get(_WIDTH), second.get(_HEIGHT)) == (self.width, self.height)

    @property
    def has_alpha(self) -> bool:
        """Older programs write RGBA without saying what the fourth band is."""
        unmarked = self.extra is None and self.photometric == _RGB and self.bands == 4
        return unmarked or self.extra in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)

    @property
    def has_palette(self) -> bool:
        return self.photometric == _PALETTE

    @property
    def is_white_at_zero(self) -> bool:
        return self.photometric == _WHITE_IS_ZERO

    @property
    def decodes_premultiplied(self) -> bool:
        """OpenCV reads 8 bits through libtiff's RGBA interface, which multiplies by alpha."""
        if self.decoder() == "pillow":
            return False
        straight = self.extra == _STRAIGHT_ALPHA
        return self.extra == _PREMULTIPLIED_ALPHA or (straight and self.bits <= 8)

    @property
    def decodes_inverted(self) -> bool:
        """Above 8 bits, both decoders ignore that zero is white."""
        return self.is_white_at_zero and self.bits > 8

    def decoder(self) -> Decoder:
        is_grey = self.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO)
        is_rgb = self.photometric == _RGB and self.bands in (3, 4)
        only_colours = self.bands == _COLOUR_BANDS.get(self.photometric, 1)
        if is_grey and self.bands > 2:
            raise UnreadableError(f"it has {self.bands} grey bands, and none is marked as a colour")
        if is_grey and self.planar and self.has_alpha:
            raise UnreadableError("it has grey and alpha in separate planes")
        # In 8-bit colour, OpenCV mirrors each tile in its place instead of the whole image.
        opencv_reads = self.compression in _OPENCV_COMPRESSIONS and not (
            self.tiled and self.orientation > 1 and (self.bits <= 8 or self.planar)
        )
        if self.planar and self.bits > 8:
            plain = is_rgb and self.bits == 16 and self.unsigned and not self.has_alpha
            if plain and opencv_reads:
                return "opencv colour"
            if self.compression == 1:  # Pillow would take these planes for 8-bit ones.
                raise UnreadableError(f"it has {self.bands} separate planes of {self.bits} bits")
            return "pillow"
        if not opencv_reads:
            return "pillow"
        if self.bits > 8:
            return "opencv" if is_rgb or (is_grey and only_colours) else "pillow"
        return "opencv" if self.bits in (1, 8) and (is_rgb or only_colours) else "pillow"
