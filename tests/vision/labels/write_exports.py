"""Writes `exports/` with the labelling tools' own exporters. It needs an environment of its own:

    pip install datumaro==1.5.2 label-studio-sdk==2.1.6 supervision==0.34.1 "numpy<2.4"

Each object is painted in its class's channel, so the tests find the right boxes in the pixels.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import cv2
import datumaro
import numpy as np
import supervision
from datumaro.util import mask_tools
from label_studio_sdk.converter import Converter
from PIL import Image

CLASSES = ["pen", "cup", "ring"]
HEIGHT, WIDTH = 40, 60
BOX, OVERHANGING, RING = (5, 4, 25, 16), (45, 20, 70, 36), (8, 22, 24, 38)


def painted(*boxes):
    """The first box is of class 0, and so on."""
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for channel, (x1, y1, x2, y2) in enumerate(boxes):
        image[y1:y2, x1:x2, channel] = 255
    return image


def masks():
    """Of BOX, OVERHANGING and RING, which has a hole."""
    found = painted(BOX, OVERHANGING, RING).transpose(2, 0, 1) > 0
    found[2, 27:33, 13:19] = False
    return found


def cvat():
    """With the attributes that CVAT gives to each shape before it calls Datumaro."""

    def box(corners, label, rotation=0.0):
        x1, y1, x2, y2 = corners
        attributes = {"occluded": False, "rotation": rotation}
        return datumaro.Bbox(x1, y1, x2 - x1, y2 - y1, label=label, attributes=attributes)

    def item(name, subset, pixels, shapes):
        media = datumaro.Image.from_numpy(pixels[..., ::-1].copy(), ext=".png")
        return datumaro.DatasetItem(name, subset=subset, media=media, annotations=shapes)

    def export(folder, format, *items):
        dataset = datumaro.Dataset.from_iterable(items, categories=CLASSES)
        dataset.export(folder, format, save_media=True)

    mask_tools.mask_to_rle = mask_tools.mask_to_rle_py  # The compiled one writes wrong counts.
    boxes = [box(BOX, 0), box(OVERHANGING, 1)]
    mask = datumaro.Mask(masks()[2], label=2, attributes={"occluded": False})
    turned = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    corners = cv2.boxPoints(((29.5, 19.5), (30, 8), 60))
    cv2.fillPoly(turned, [corners.round().astype(np.int32)], (255, 0, 0))
    export(
        "cvat_coco",
        "coco_instances",
        item("a", "default", painted(BOX, OVERHANGING, RING), [*boxes, mask]),
        item("b", "default", turned, [box((15, 16, 45, 24), 0, rotation=60.0)]),
        item("c", "default", painted(), []),
    )
    train = item("a", "train", painted(BOX, OVERHANGING), boxes)
    export("cvat_yolo", "yolo", train, item("b", "valid", painted(BOX), boxes[:1]))
    export("cvat_ultralytics", "yolo_ultralytics", train, item("b", "val", painted(BOX), boxes[:1]))


def label_studio(uploads):
    """b.png is stored on its side. Regions are in percent of the upright image, as shown."""

    def region(kind, label, **value):
        sizes = {"original_width": WIDTH, "original_height": HEIGHT}
        names = {"from_name": kind, "to_name": "image", "type": kind}
        return {**sizes, **names, "value": {**value, kind: [CLASSES[label]]}}

    def percent(corners):
        return (np.array(corners) * 100 / (WIDTH, HEIGHT, WIDTH, HEIGHT)).tolist()

    def rectangle(corners, label):
        x1, y1, x2, y2 = percent(corners)
        return region(
            "rectanglelabels", label, x=x1, y=y1, width=x2 - x1, height=y2 - y1, rotation=0
        )

    x1, y1, x2, y2 = percent(RING)
    polygon = region("polygonlabels", 2, points=[[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
    regions = [rectangle(BOX, 0), rectangle(OVERHANGING, 1), polygon]
    (uploads / "1").mkdir()
    (exif := Image.Exif())[274] = 6
    picture = Image.fromarray(painted(BOX, OVERHANGING, RING))
    picture.save(uploads / "1/a.png")
    picture.transpose(Image.Transpose.ROTATE_90).save(uploads / "1/b.png", exif=exif)
    Image.fromarray(painted()).save(uploads / "1/c.png")
    tasks = [
        {
            "id": n,
            "data": {"image": f"/data/upload/1/{name}.png"},
            "annotations": [{"result": result}],
        }
        for n, (name, result) in enumerate({"a": regions, "b": regions, "c": []}.items())
    ]
    (uploads / "tasks.json").write_text(json.dumps(tasks))
    labels = [f'<Label value="{name}" category="{n}"/>' for n, name in enumerate(CLASSES)]
    config = f"""<View><Image name="image" value="$image"/>
        <RectangleLabels name="rectanglelabels" toName="image">
        {labels[0]}{labels[1]}</RectangleLabels>
        <PolygonLabels name="polygonlabels" toName="image">{labels[2]}</PolygonLabels></View>"""

    def converter(upload_dir):
        return Converter(config, None, upload_dir=str(upload_dir))

    tasks_file = str(uploads / "tasks.json")
    converter(uploads).convert_to_coco(tasks_file, "label_studio_coco", is_dir=False)
    converter(uploads).convert_to_yolo(tasks_file, "label_studio_yolo", is_dir=False)
    converter(uploads).convert_to_yolo(tasks_file, "label_studio_obb", is_dir=False, is_obb=True)
    # As when the images lie in a storage that the exporter cannot read.
    converter(uploads / "none").convert_to_coco(tasks_file, "label_studio_no_images", is_dir=False)


def roboflow(folder):
    """Roboflow's own library, in the folders of its service's downloads."""
    path = str(folder / "a.png")
    Image.fromarray(painted(BOX, OVERHANGING, RING)).save(path)
    corners = np.array([BOX, OVERHANGING, RING], float)

    def dataset(count, mask=None):
        found = supervision.Detections(corners[:count], mask, class_id=np.arange(count))
        return supervision.DetectionDataset(CLASSES, [path], {path: found})

    train = "roboflow_coco/train"
    dataset(3, masks()).as_coco(train, f"{train}/_annotations.coco.json")
    Image.fromarray(painted(BOX, OVERHANGING)).save(path)
    train = "roboflow_yolo/train"
    dataset(2).as_yolo(f"{train}/images", f"{train}/labels", "roboflow_yolo/data.yaml")


if __name__ == "__main__":
    exports = Path(__file__).resolve().with_name("exports")
    shutil.rmtree(exports, ignore_errors=True)
    exports.mkdir()
    os.chdir(exports)
    cvat()
    with tempfile.TemporaryDirectory() as name:
        label_studio(Path(name))
        roboflow(Path(name))
