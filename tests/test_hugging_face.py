import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from bitexp.errors import InputError
from bitexp.models.image_processors import follow
from bitexp.models.zoo import describe, fetch

IMAGES = torch.linspace(0, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
PROCESSORS = {
    "stretched": ("ViT", {"size": {"height": 24, "width": 32}}),
    "unscaled": ("ViT", {"size": 24, "do_rescale": False, "do_normalize": False}),
    "crop_pct": ("ConvNext", {"size": {"shortest_edge": 31}, "crop_pct": 0.875}),
    "384": ("ConvNext", {"size": {"shortest_edge": 384}}),
    "short side": ("Bit", {"size": {"shortest_edge": 37}, "crop_size": 32}),
    "stretched and cropped": ("DeiT", {"size": 37, "crop_size": 32}),
}


def processor(family, **settings):
    return getattr(transformers, f"{family}ImageProcessorPil")(**settings)


def vit(kind="ViTForImageClassification", labels=("cat", "dog"), **options):
    config = transformers.ViTConfig(
        **{"hidden_size": 8, "intermediate_size": 16, "image_size": 16, "patch_size": 8},
        **{"num_hidden_layers": 1, "num_attention_heads": 2, "id2label": dict(enumerate(labels))},
    )
    return getattr(transformers, kind)(config, **options).eval()


def saved(network, folder="model"):
    network.save_pretrained(folder)
    processor("ViT", size=16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("style", PROCESSORS)
def test_pixels_equal_the_processors(style):
    family, settings = PROCESSORS[style]
    own = processor(family, **settings)
    framing, mean, std = follow(own, 3)

    @given(st.integers(20, 90), st.integers(20, 90))
    def check(width, height):
        assume((height, width) != (framing.height, framing.width))
        noise = np.random.default_rng(1).integers(0, 256, (height, width, 3), np.uint8)
        image = Image.fromarray(noise)
        ours = (framing.apply(image) / 255 - mean) / std
        assert np.allclose(ours.transpose(2, 0, 1), own(image)["pixel_values"][0], atol=1e-5)

    check()


@pytest.mark.parametrize(
    ("family", "settings"),
    [("MobileViT", {}), ("Bit", {"do_center_crop": False}), ("ViT", {"do_resize": False})],
)
def test_a_processor_that_cannot_be_followed_is_refused(family, settings):
    with pytest.raises(InputError, match=f"{family}ImageProcessor does more"):
        follow(processor(family, **settings), 3)


def test_a_classifier_loads_from_a_folder_in_silence(capfd):
    folder = saved(source := vit())
    capfd.readouterr()
    published = fetch(folder, None)
    assert tuple(capfd.readouterr()) == ("", "")
    with Path(folder, "model.safetensors").open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(bytes(1000))
    assert torch.equal(published.network(IMAGES).logits, source(IMAGES).logits)
    assert (published.class_names, published.mean) == (["cat", "dog"], (0.5, 0.5, 0.5))
    assert published.framing.describe() == "stretched to 16"
    assert describe(published.network) == published
    assert describe(source).framing is None
    published.network.classifier = torch.nn.Linear(8, 3)
    assert describe(published.network).class_names is None


def test_a_backbone_gets_no_random_layer():
    source = vit("ViTModel", add_pooling_layer=False)
    source.save_pretrained("model")
    published = fetch("model", None)
    assert published.network.state_dict().keys() == source.state_dict().keys()
    assert (published.framing, published.class_names) == (None, None)
    source.config.architectures = ["ViTForImageClassification"]
    source.config.save_pretrained("model")
    with pytest.raises(InputError, match=r"no weights for classifier\.bias"):
        fetch("model", None)


@pytest.mark.parametrize("kind", ["ViTForImageClassification", "ViTModel"])
@pytest.mark.parametrize("file", ["tuned/model.safetensors", "tuned.ckpt"])
def test_a_weights_file_brings_its_own_head(kind, file):
    saved(tuned := vit(labels="abc"), "tuned")
    state = {f"model.{name}": value for name, value in tuned.state_dict().items()}
    torch.save({"state_dict": state}, "tuned.ckpt")
    published = fetch(saved(vit(kind)), file)
    assert torch.equal(published.network(IMAGES).logits, tuned(IMAGES).logits)
    assert published.class_names is None


def test_what_cannot_be_loaded_gets_one_line(monkeypatch):
    transformers.BertConfig(num_hidden_layers=1).save_pretrained("text")
    with pytest.raises(InputError, match="BertModel, which does not take images"):
        fetch("text", None)
    vit().config.save_pretrained("pickled")
    torch.save(vit().state_dict(), "pickled/pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        fetch("pickled", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'bitexp\[huggingface\]'"):
        fetch("pickled", None)
