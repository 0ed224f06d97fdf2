import pytest
import timm
import torch
from PIL import Image

from shmring import RingLoader, vision

pytestmark = pytest.mark.frameworks


@pytest.mark.timeout(300)
def test_a_published_model_gives_timms_own_top_1_on_every_sample(samples):
    try:
        model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    config = timm.data.resolve_model_data_config(model)
    side = config["input_size"][-1]
    resize = vision.Resize(int(side / config["crop_pct"]), antialias=True, interpolation="bicubic")
    dataset = vision.ImageFolder(samples / "imagenet", [resize, vision.CenterCrop(side)])
    transform = timm.data.create_transform(**config)
    pictures = (Image.open(dataset.path(index)).convert("RGB") for index in range(len(dataset)))
    normalize = vision.Normalize(channels_last=True)
    with (
        torch.no_grad(),
        RingLoader(dataset, 25, device="cpu", device_transform=normalize) as loader,
    ):
        found = torch.cat([model(images).argmax(1) for images, _ in loader])
        wanted = model(torch.stack(list(map(transform, pictures)))).argmax(1)
    assert len(found) == 125 and torch.equal(found, wanted)
