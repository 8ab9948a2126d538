import json
import pickle

import numpy as np
import pytest
import timm.data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from bitexp.data.framing import Framing
from bitexp.errors import InputError
from bitexp.models.zoo import describe
from bitexp.records import DetectorRow, Record
from bitexp.tracking.migrations import MIGRATIONS

sides = st.integers(20, 90)


def picture(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def timm_network(**config):
    network = nn.Module()
    network.pretrained_cfg = config
    return network


def resized_and_cropped(image, size, resize, interpolation, whole):
    """A square framing as release 0.1.0 made it."""
    if image.size == (size, size):
        return image
    width, height = (int(resize * side / min(image.size)) for side in image.size)
    left, top = whole((width - size) / 2), whole((height - size) / 2)
    image = image.resize((width, height), Image.Resampling[interpolation.upper()])
    return image.crop((left, top, left + size, top + size))


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (24, 37), (41, 19)])
@given(sides, sides, st.sampled_from([0.875, 0.95, 1.0, 1.15]))
def test_framing_equals_timms_transform(mode, size, width, height, crop):
    network = timm_network(input_size=(3, *size), crop_mode=mode, crop_pct=crop)
    config, image = timm.data.resolve_model_data_config(network), picture(width, height)
    expected = timm.data.create_transform(**config, normalize=False)(image).permute(1, 2, 0)
    framing = describe(network).framing
    assert np.array_equal(framing.apply(image), image if (height, width) == size else expected)
    assert Framing.from_parts(json.loads(json.dumps(framing.parts())) | {"layer": 1}) == framing
    assert {pickle.loads(pickle.dumps(framing))} == {framing}


@given(sides, sides, st.integers(24, 40), st.booleans())
def test_a_stored_square_framing_gives_the_same_pixels(width, height, resize, rounds_down):
    resize = 28 if rounds_down else resize
    stored = {"size": 28, "resize": resize, "interpolation": "bicubic", "channels": 3}
    stored |= dict.fromkeys([*DetectorRow.__annotations__, "layer"]) | {
        "crop_rounds_down": rounds_down
    }
    record = Record(tables={"detector": [stored]})
    MIGRATIONS[1](record)
    framing = Framing.from_parts(record.tables["detector"][0]["framing"])
    image = picture(width, height)
    expected = resized_and_cropped(image, 28, resize, "bicubic", int if rounds_down else round)
    assert np.array_equal(framing.apply(image), expected)


@pytest.mark.parametrize("size", [(224, 224), (160, 160), (299, 299), (256, 192)])
def test_a_damagenet_twin_without_an_attack_equals_its_original(size):
    original = picture(500, 375)
    twin = resized_and_cropped(original, 224, 224, "nearest", int)
    framing = Framing(height=size[0], width=size[1], resize=(320, 320)).as_damagenet()
    assert np.array_equal(framing.apply(original), framing.apply(twin))
    final = picture(size[1], size[0])
    assert np.array_equal(framing.apply(final), final)
    assert Framing.from_parts(framing.parts()) == framing


def test_adjusting_keeps_the_published_crop_ratio():
    framing = describe(timm_network(input_size=(3, 224, 224), crop_pct=0.95)).framing
    assert framing.adjusted(None, None, None) == framing
    assert framing.describe() == "short side to 235, centre crop 224"
    assert framing.adjusted((320, 320), None, None).resize == (336, 336)
    assert framing.adjusted((64, 64), 80, 1).describe() == "short side to 80, centre crop 64"
    assert framing.adjusted((64, 32), None, 1).apply(picture(50, 40)).shape == (64, 32, 1)
    assert Framing.plain(28, 28, 1).adjusted((56, 56), None, None) == Framing.plain(56, 56, 1)
    with pytest.raises(InputError, match=r"resize is 200, but .* crop of 224"):
        framing.adjusted(None, 200, None)
    with pytest.raises(InputError, match="1 channel or 3, not 4"):
        framing.adjusted(None, None, 4)
