"""Packed layers, folded exports and the bfloat16 search, each against the plain way."""

import copy

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bitexp
from bitexp.attacks.apgd import APGD
from bitexp.attacks.base import log_odds_against
from bitexp.attacks.carlini_wagner import CarliniWagner
from bitexp.attacks.ddn import DDN
from bitexp.attacks.linf import PGD
from bitexp.models.onednn import PackedLayers, has_kernels_for
from bitexp.models.subject import Subject
from bitexp.models.wrappers import moved_copy

needs_onednn = pytest.mark.skipif(not has_kernels_for(torch.float32), reason="no oneDNN")


def plain_gradient(model, images, weights):
    outputs = model(leaf := images.clone().requires_grad_())
    return outputs, torch.autograd.grad((outputs * weights(outputs)).sum(), leaf)[0]


@needs_onednn
@given(
    kernel=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.integers(1, 2),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    bias=st.booleans(),
)
def test_a_packed_convolution_has_torchs_values_and_gradient(
    kernel, stride, padding, dilation, groups, bias
):
    torch.manual_seed(0)
    layer = nn.Conv2d(4, 8, kernel, stride, padding, dilation, groups, bias)
    packed = PackedLayers(layer, with_convolutions=True)
    # The second shape meets weights that were laid out for the first.
    for shape in ((3, 4, 9, 11), (1, 4, 20, 8)):
        images = torch.randn(shape)
        expected = plain_gradient(copy.deepcopy(layer).double(), images.double(), torch.cos)
        with packed.in_use():
            found = plain_gradient(layer, images, torch.cos)
        assert "WithGradient" in found[0].grad_fn.name()
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, check_dtype=False)


class Branching(nn.Module):
    """Its export has a constant, a cast and a new tensor, besides batch norms."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU()),
        )
        self.head, self.offset = nn.Linear(8, 4), torch.tensor(0.25)
        for norm in self.body[1::3]:
            norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.5, 2)

    def forward(self, images):
        maps = self.body(images.to(torch.float32) - self.offset * torch.ones(3, 1, 1))
        return self.head(maps.mean(dim=(2, 3)))


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    model, images = Branching().eval(), torch.rand(5, 3, 64, 64)
    batch = ({0: torch.export.Dim("n")},)
    return model, torch.export.export(model, (images,), dynamic_shapes=batch).module(), images


def test_an_export_is_folded_and_runs_in_bfloat16(exported):
    model, export, images = exported
    subject = Subject(export, images)
    assert "batch_norm" in export.code and "batch_norm" not in subject._fast.code
    torch.testing.assert_close(subject.logits(images), model(images))
    rough = subject.placed("cpu", "bfloat16").logits(images)
    assert rough.dtype == torch.bfloat16
    torch.testing.assert_close(rough.float(), model(images), atol=0.02, rtol=0)


def test_an_export_moves_to_another_device_and_the_original_stays(exported):
    model, export, images = exported
    moved = moved_copy(export, "meta", torch.float32)
    assert moved(images.to("meta")).device.type == "meta"
    torch.testing.assert_close(export(images), model(images))


class Misled(Subject):
    """Its guide has the right gradients, but claims wins long before the model is fooled."""

    def guide(self):
        return self.rough


@pytest.fixture(scope="module")
def misled(cnn, pixels):
    images = pixels[4000:4024]
    images = images[cnn(images).argmax(dim=1) != 8]
    rough = copy.deepcopy(cnn)
    rough.fc2.bias.data[8] += 1.5
    subject = Misled(cnn, images)
    subject.rough = Subject(rough, images)
    return subject, images, cnn(images).argmax(dim=1)


@pytest.mark.parametrize("attack", [DDN(), CarliniWagner(steps=25)], ids=["ddn", "cw"])
def test_a_nearest_image_fools_the_model_whatever_its_guide_claims(misled, cnn, attack):
    subject, images, labels = misled
    found = attack.perturb(subject, images, labels, range(len(images)))
    assert found.isfinite().all() and (cnn(found).argmax(dim=1) != labels).all()


@pytest.mark.parametrize("kind", [PGD, APGD])
def test_a_guides_claim_breaks_no_image(misled, kind):
    subject, images, labels = misled
    subject = copy.copy(subject)
    always_eight = copy.deepcopy(subject.rough.for_export()[0])
    always_eight.fc2.bias.data[8] += 100
    subject.rough = Subject(always_eight, images)
    attack, seeds = kind(2 / 255), range(len(images))
    assert attack.search_on(subject, 2 / 255).guide is subject.rough
    assert attack.search_on(subject, 1 / 255).guide is subject
    standing = set(attack.withstanding(subject, images, labels, seeds).tolist())
    exact = kind(2 / 255, search_precision="float32").withstanding(subject, images, labels, seeds)
    assert standing >= set(exact.tolist()) and len(exact) > len(images) / 2


@pytest.mark.skipif(not has_kernels_for(torch.bfloat16), reason="no bfloat16")
def test_a_real_network_is_searched_in_bfloat16_with_the_same_result(pixels):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    images = nn.functional.interpolate(pixels[:16], 64).repeat(1, 3, 1, 1) * 0.5 + 0.25
    subject = Subject(model, images)
    (exact, logits), (rough, _) = (
        each.gradient(images, None, log_odds_against) for each in (subject, subject.guide())
    )
    assert subject.guide().logits(images).dtype == torch.bfloat16
    assert torch.cosine_similarity(exact.flatten(), rough.flatten(), dim=0) > 0.7
    fast, plain = (
        bitexp.pgd_accuracy(model, images, logits.argmax(dim=1), [0, 4 / 255], search_precision=p)
        for p in ("auto", "float32")
    )
    assert fast[0] == 1 > fast[1]
    np.testing.assert_array_equal(fast, plain)
