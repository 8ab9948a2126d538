import argparse
import copy
import os

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

from bitexp import InputError, extract_bits
from bitexp.models import zoo
from bitexp.models.spec import ModelSpec, Preprocessing
from bitexp.models.subject import Subject
from bitexp.models.weights import load_weights
from bitexp.settings.images import DEFAULT_MODEL


class Operations(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return function(*args, **kwargs or {})


def test_taps_equal_activations_computed_by_hand(cnn, pixels):
    x = pixels[:40]
    first = cnn.norm(cnn.conv1(x)).relu()
    second = cnn.conv2(first).relu()
    third = cnn.conv3(second).clamp(0, 6)
    expected = {
        "relu": second,
        "capped": third,
        "relu#1": cnn.fc1(third.flatten(1)),
        "relu:1": first,
    }
    exported = torch.export.export(cnn, (x,), dynamic_shapes=({0: torch.export.Dim("n")},)).module()
    for model in (cnn, exported):
        assert list(extract_bits(model, x)) == ["relu", "capped", "relu#1"]
        for name, bits in extract_bits(model, x.numpy(), "all,relu:1").items():
            assert (bits.to_array() != (expected[name] > 0).flatten(1).numpy()).mean() < 1e-4


def test_resnet50_has_the_papers_layers_and_equals_hooks():
    loaded, published = ModelSpec(DEFAULT_MODEL).load(), zoo.fetch(DEFAULT_MODEL, None)
    subject, outputs = loaded.subject, []
    taps = subject.choose_taps(["all"])
    assert [t.size for t in taps] == [802_816] * 4 + [401_408] * 4 + [200_704] * 6 + [100_352] * 3
    assert subject.choose_taps(["layer4.2", "last", "17"]) == taps[-1:]
    assert loaded.framing.describe() == "short side to 256, centre crop 224"
    images = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    published.network.layer3[2].register_forward_hook(lambda *call: outputs.append(call[2] > 0))
    published.network(torchvision.transforms.Normalize(published.mean, published.std)(images))
    with Operations() as seen:
        bits = subject.read(images, [taps[10]]).bits[taps[10]]
    assert {"conv2d", "_convolution_pointwise"} & seen.names and "batch_norm" not in seen.names
    assert (bits.to_array() != outputs[0].flatten(1).numpy()).mean() < 1e-4
    rough = loaded.placed("cpu", "bfloat16").read(images, [taps[10]]).bits[taps[10]]
    assert 0 < (bits.to_array() != rough.to_array()).mean() < 0.03


def test_the_pass_stops_at_the_last_layer_wanted(cnn, pixels):
    sizes = []
    with cnn.fc2.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0]))):
        extract_bits(cnn, pixels[:9], 1)
    assert 9 not in sizes


@pytest.mark.parametrize("layer", ["unused", "0", "9", "3-1", "fc1"])
def test_a_tap_that_never_fires_is_an_error(cnn, pixels, layer):
    model = copy.deepcopy(cnn)
    model.unused = nn.ReLU()
    with pytest.raises(InputError, match=r"no gate fires at layer .* choices: 1-3"):
        extract_bits(model, pixels[:2], layer)


class Awkward(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.conv, self.norm, self.fault = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), fault
        self.norm.running_mean.fill_(0.3)
        if fault == "is pruned":
            prune.l1_unstructured(self.conv, "weight", 0.5)

    def forward(self, x):
        y = self.conv(x)
        if self.fault == "reads the convolution twice":
            return (self.norm(y) + y).relu().mean(dim=(2, 3)) * 0
        return (
            self.norm(y).relu().view(len(x), -1)
            if "memory" in self.fault
            else self.norm(y).relu().mean(dim=(2, 3))
        )


@pytest.mark.parametrize(
    "fault", ["reads the convolution twice", "needs contiguous memory", "is pruned"]
)
def test_a_model_that_cannot_be_folded_runs_unfolded(pixels, fault):
    model = Awkward(fault).eval()
    subject = Subject(model, pixels)
    with Operations() as seen:
        subject.read(pixels[:2], subject.taps)
    assert "batch_norm" in seen.names
    assert len(extract_bits(model, pixels[:20])["relu#1"]) == 20


def test_a_model_without_gates_has_no_taps(pixels):
    assert Subject(nn.Sequential(nn.Flatten(), nn.Linear(784, 3), nn.Hardtanh()), pixels).taps == []


@pytest.mark.parametrize("form", ["safetensors", "state dict", "lightning", "head behind dropout"])
def test_weights_load_with_a_replaced_head(tmp_path, form):
    source, path = torchvision.models.resnet18(num_classes=3).eval(), tmp_path / "weights.pt"
    if form == "head behind dropout":
        source.fc = nn.Sequential(nn.Dropout(), source.fc).eval()
    state = source.state_dict()
    if form == "safetensors":
        save_file(state, path := tmp_path / "weights.safetensors")
    elif form == "lightning":
        state = {f"model.{name}": value for name, value in state.items()} | {
            "loss.weight": torch.ones(3)
        }
        torch.save(
            {
                "state_dict": state,
                "hyper_parameters": argparse.Namespace(data=tmp_path, rate=np.float64(1)),
            },
            path,
        )
    else:
        torch.save(state, path)
    loaded, images = zoo.fetch("resnet18", str(path)).network, torch.rand(2, 3, 32, 32)
    assert np.array_equal(loaded(images).detach(), source(images).detach())


def test_weights_files_run_no_code_and_must_fit(tmp_path, cnn):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": MakesAFolder()}, tmp_path / "code.pt")
    with pytest.raises(InputError, match="would run code"):
        load_weights(cnn, tmp_path / "code.pt")
    assert not (tmp_path / "ran").exists()
    torch.save(
        {k: v for k, v in cnn.state_dict().items() if k != "conv2.bias"}, tmp_path / "part.pt"
    )
    with pytest.raises(InputError, match=r"differs at conv2\.bias"):
        load_weights(copy.deepcopy(cnn), tmp_path / "part.pt")


def test_preprocessing_is_never_guessed(small_model):
    with pytest.raises(InputError, match="give --std, --size"):
        ModelSpec(small_model["model"], None, Preprocessing(mean=(0.0,))).load()
    with pytest.raises(InputError, match="cannot load the model 'resnet49'"):
        ModelSpec("resnet49").load()


@pytest.mark.cuda
def test_bits_on_a_gpu_equal_the_cpus(cnn, pixels):
    on_gpu, on_cpu = (
        extract_bits(m, pixels[:64])["capped"] for m in (copy.deepcopy(cnn).cuda(), cnn)
    )
    assert (on_gpu.to_array() != on_cpu.to_array()).mean() < 1e-4
