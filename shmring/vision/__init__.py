"""Image datasets and transforms on OpenCV that write straight into a slot's rows."""

try:
    import cv2  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "shmring.vision needs OpenCV, and `cv2` is not installed. Any build serves: "
        "pip install opencv-python-headless",
        name="cv2",
    ) from error

from shmring.vision._datasets.any_source import Images
from shmring.vision._datasets.aspect_buckets import AspectBuckets
from shmring.vision._datasets.classification import ImageFolder, ImageList
from shmring.vision._datasets.coco import CocoDataset
from shmring.vision._datasets.detection import YoloDataset
from shmring.vision._datasets.segmentation import SegmentationFolder
from shmring.vision._datasets.yolo_targets import YoloTargets
from shmring.vision._decode.reading import read_image
from shmring.vision._device.mix_batch import MixBatch
from shmring.vision._device.normalize import Normalize
from shmring.vision._errors import ImageError, LabelError
from shmring.vision._fields import Depth, Keypoints, Mask
from shmring.vision._preview import preview
from shmring.vision._steps.chain import Compose, Views
from shmring.vision._steps.color import (
    ColorJitter,
    GaussianBlur,
    GaussianNoise,
    Grayscale,
    HueSaturationExposure,
    RandomErasing,
    Solarize,
)
from shmring.vision._steps.geometry import (
    CenterCrop,
    CropJitter,
    HorizontalFlip,
    RandomAffine,
    RandomCrop,
    RandomResizedCrop,
    RandomRotation,
    Resize,
    VerticalFlip,
)
from shmring.vision._steps.letterbox import Letterbox
from shmring.vision._steps.mixing import MixUp, Mosaic
from shmring.vision._steps.policies import RandAugment, TrivialAugment

__all__ = [
    "AspectBuckets",
    "CenterCrop",
    "CocoDataset",
    "ColorJitter",
    "Compose",
    "CropJitter",
    "Depth",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "HorizontalFlip",
    "HueSaturationExposure",
    "ImageError",
    "ImageFolder",
    "ImageList",
    "Images",
    "Keypoints",
    "LabelError",
    "Letterbox",
    "Mask",
    "MixBatch",
    "MixUp",
    "Mosaic",
    "Normalize",
    "RandAugment",
    "RandomAffine",
    "RandomCrop",
    "RandomErasing",
    "RandomResizedCrop",
    "RandomRotation",
    "Resize",
    "SegmentationFolder",
    "Solarize",
    "TrivialAugment",
    "VerticalFlip",
    "Views",
    "YoloDataset",
    "YoloTargets",
    "preview",
    "read_image",
]
