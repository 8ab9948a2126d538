"""Bits of real architectures against plain hooks."""

import copy
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torchvision import models

import bitexp
from bitexp.models import zoo
from bitexp.models.subject import Subject

ACTIVATIONS = ("ReLU", "ReLU6", "GELU", "GELUTanh", "SiLU", "Hardswish", "LeakyReLU", "Mish")
ACTIVATIONS += ("GELUActivation", "QuickGELU")
SMALL_VIT = {"image_size": 64, "patch_size": 16, "num_layers": 2, "num_heads": 2}
# Each architecture with the last layer of its main path, read off its source.
TORCHVISION = {
    "resnet18": "layer4.1.relu",
    "resnext50_32x4d": "layer4.2.relu",
    "squeezenet1_1": "classifier.2",
    "densenet121": "relu#1",
    "googlenet": "inception5b.branch4.1.relu#1",
    "shufflenet_v2_x0_5": "conv5.2",
    "mnasnet0_5": "layers.16",
    "mobilenet_v2": "features.18.2",
    "mobilenet_v3_small": "classifier.1",
    "regnet_x_400mf": "trunk_output.block4.block4-11.activation",
    "regnet_y_400mf": "trunk_output.block4.block4-5.activation",
    "efficientnet_b0": "features.8.2",
    "convnext_tiny": "features.7.2.block.4",
    "swin": "features.3.1.mlp.1",
    "swin_v2": "features.3.1.mlp.1",
    "vit": "encoder.layers.encoder_layer_1.mlp.1",
}
TIMM = {
    "resnet10t": "layer4.0.act2",
    "seresnet18": "layer4.1.act2",
    "skresnet18": "layer4.1.act",
    "mobilenetv3_small_050": "act2",
    "ghostnet_050": "act2",
    "lcnet_035": "act2",
    "test_efficientnet": "bn2.act",
    "test_convnext": "stages.3.blocks.1.mlp.act",
    "test_nfnet": "final_act",
    "test_byobnet": "stages.3.0.act",
    "test_vit": "blocks.5.mlp.act",
    "deit_tiny_distilled_patch16_224": "blocks.1.mlp.act",
    "mixer_s32_224": "blocks.7.mlp_channels.act",
    "gmixer_12_224": "blocks.11.mlp_channels.act",
    "eva02_tiny_patch14_224": "blocks.1.mlp.act",
    "cs3darknet_focus_s": "stages.3.conv_transition.bn.act",
}


def build(name):
    torch.manual_seed(0)
    if name == "vit":
        return models.VisionTransformer(**SMALL_VIT, hidden_dim=32, mlp_dim=64)
    if name.startswith("swin"):
        swin = models.swin_transformer
        second = {"block": swin.SwinTransformerBlockV2, "downsample_layer": swin.PatchMergingV2}
        parts = second if name == "swin_v2" else {}
        return swin.SwinTransformer([4, 4], 32, [2, 2], [2, 4], [4, 4], **parts)
    if name in TORCHVISION:
        return models.get_model(name, **({"init_weights": False} if name == "googlenet" else {}))
    options = {"img_size": 64} if name.endswith(("vit", "224")) else {}
    return timm.create_model(name, **options | ({"depth": 2} if "tiny" in name else {}))


def hooked_signs(model, images):
    """Module -> the signs of its last input; and those of each module's first F.relu."""
    signs, running, relu = {}, [], nn.functional.relu

    def enter(name, module, arguments):
        running.append(name)
        if type(module).__name__ in ACTIVATIONS:
            signs[name] = arguments[0] > 0

    def leave(*_):
        running.pop()

    def noted_relu(values, *rest, **options):
        signs.setdefault(f"{running[-1]}.relu#1".lstrip("."), values > 0)
        return relu(values, *rest, **options)

    with ExitStack() as hooks, torch.no_grad(), patch.object(nn.functional, "relu", noted_relu):
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *c, n=name: enter(n, *c)))
            hooks.enter_context(module.register_forward_hook(leave))
        model(images.clone())
    return {name: values.flatten(1).numpy() for name, values in signs.items()}


def assert_equal_to_hooks(found, expected):
    assert found
    for name, bits in found.items():
        # Folding rounds differently, which can flip a value that is all but zero.
        assert np.mean(np.asarray(bits) != expected[name]) < 2e-4, name


@pytest.mark.parametrize("name", [*TORCHVISION, *TIMM])
def test_bits_equal_hooks_and_nothing_is_changed(name):
    model, images = build(name), torch.randn(16, 3, 64, 64)
    state, original = copy.deepcopy(model.state_dict()), images.clone()
    found = bitexp.extract_bits(model, images)
    assert torch.equal(images, original) and all(module.training for module in model.modules())
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert_equal_to_hooks(
        {k: v[:4] for k, v in found.items()}, hooked_signs(model.eval(), images[:4])
    )
    assert list(bitexp.extract_bits(model, images[:1], "last")) == [(TORCHVISION | TIMM)[name]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "vit"])
def test_compiled_and_exported_models_give_the_eager_bits(name):
    model, images = build(name).eval(), torch.randn(5, 3, 64, 64)
    expected = hooked_signs(model, images)
    layers = list(bitexp.extract_bits(model, images))
    # Exported for a batch of exactly three, which five images neither fill nor divide.
    exported = torch.export.export(model, (images[:3],)).module()
    for form in (torch.compile(model, fullgraph=True), nn.DataParallel(model), exported):
        found = bitexp.extract_bits(form, images)
        assert list(found) == layers
        assert_equal_to_hooks(found, expected)


def test_a_relu_network_keeps_its_side_gates_and_any_other_leaves_them_out():
    images = torch.randn(2, 3, 64, 64)
    assert any(".se." in name for name in bitexp.extract_bits(build("seresnet18"), images))
    for size in (32, 64):
        subject = Subject(build("mobilenet_v3_small"), torch.randn(2, 3, size, size))
        gates = {tap.name for tap in subject.taps if tap.name.endswith(".activation")}
        assert len(gates) == 9 and not gates & {tap.name for tap in subject.choose_taps(["all"])}


@pytest.mark.parametrize(
    ("name", "layers", "last_shape"),
    [
        ("timm/vit_small_patch16_224.augreg_in21k_ft_in1k", 12, (197, 1536)),
        ("timm/convnext_tiny.fb_in1k", 18, (7, 7, 3072)),
        ("timm/efficientnet_b0.ra_in1k", 33, (1280, 7, 7)),
        ("google/vit-base-patch16-224", 12, (197, 3072)),
        ("microsoft/resnet-50", 49, (2048, 7, 7)),
    ],
)
def test_pretrained_models_equal_hooks(name, layers, last_shape):
    network, images = zoo.fetch(name, None).network, torch.randn(2, 3, 224, 224)
    found = bitexp.extract_bits(network, images)
    assert len(found) == layers and list(found.values())[-1].layer_shape == last_shape
    assert_equal_to_hooks(found, hooked_signs(network, images))
