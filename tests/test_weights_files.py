import argparse
import copy
import pathlib
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from bitexp.errors import InputError
from bitexp.models.weights import load_weights, split_selector

IMAGES = torch.linspace(0, 1, 2 * 3 * 4 * 4).view(2, 3, 4, 4)


def network(classes=5):
    features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    return nn.Sequential(OrderedDict(features=features, fc=nn.Linear(16, classes))).eval()


def under(prefix, module):
    return {prefix + name: value for name, value in module.state_dict().items()}


def loaded(content, selector=""):
    torch.save(content, "w.ckpt")
    load_weights(model := network(), "w.ckpt" + selector)
    return model


def optimiser_state(module):
    module = copy.deepcopy(module)
    optimiser = torch.optim.Adam(module.parameters())
    module(IMAGES).sum().backward()
    optimiser.step()
    return optimiser.state_dict()


ONE_NETWORK = {
    "another key": lambda n: {"net": n.state_dict(), "acc": 93.0},
    "training state": lambda n: {
        "network": under("module.", n),
        "opt": optimiser_state(n),
        "best_acc1": torch.tensor(0.9),
        "rng_state": torch.get_rng_state(),
    },
    "compiled": lambda n: {"state_dict": under("model._orig_mod.", n)},
    "wrapped parts": lambda n: under("features.module.", n.features) | under("fc._orig_mod.", n.fc),
    "registered twice": lambda n: under("model.", n) | under("compiled._orig_mod.", n),
    "losses and metrics": lambda n: {
        "pytorch-lightning_version": "2.5.0",
        "callbacks": {"ModelCheckpoint": {"best_k_models": {"a": torch.ones(1)}}},
        "state_dict": under("model.", n)
        | {"ce.weight": torch.ones(3), "val_acc.tp": torch.ones(1), "seen": torch.tensor(7)},
    },
    "a loss and no prefix": lambda n: n.state_dict() | {"criterion.pos_weight": torch.ones(3)},
}


@pytest.mark.parametrize("form", ONE_NETWORK)
def test_one_network_loads_however_it_was_saved(form):
    source = network(classes=3)
    model = loaded(ONE_NETWORK[form](source))
    assert torch.equal(model(IMAGES), source(IMAGES))
    assert model.fc.out_features == 3


@pytest.mark.parametrize(
    "beside",
    [
        under("head.", nn.Linear(5, 2)),
        under("norm.", nn.LayerNorm(5)),
        {"mean": torch.ones(3), "std": torch.ones(3)},
        {"temperature": torch.tensor(2.0)},
        {"class_order": torch.arange(5)},
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_tensors_that_change_the_function_are_left_out_only_when_asked(beside, nested):
    source = network()
    state = {"backbone": source.state_dict()} if nested else under("backbone.", source)
    with pytest.raises(InputError, match=rf"no place for \({next(iter(beside))}.*ckpt#backbone"):
        loaded(state | beside)
    assert torch.equal(loaded(state | beside, "#backbone")(IMAGES), source(IMAGES))


@pytest.mark.parametrize("nested", [False, True])
def test_one_of_several_networks_must_be_chosen(nested):
    teacher, student = network(), network()
    content = {"state_dict": under("teacher.", teacher) | under("student._orig_mod.", student)}
    if nested:
        content = {"teacher": teacher.state_dict(), "student": under("module.", student)}
    with pytest.raises(InputError, match=r"several networks \(teacher, student\)"):
        loaded(content)
    assert torch.equal(loaded(content, "#student")(IMAGES), student(IMAGES))
    assert torch.equal(loaded(content, "#teacher")(IMAGES), teacher(IMAGES))
    with pytest.raises(InputError, match="did you mean 'student'"):
        loaded(content, "#studnet")


def test_only_a_selected_network_may_lack_its_head():
    source = network()
    content = under("encoder.features.", source.features)
    with pytest.raises(InputError, match=r"differs at fc\.weight"):
        loaded(content)
    assert torch.equal(loaded(content, "#encoder")(IMAGES), source.features(IMAGES))


def test_a_file_name_may_hold_the_selectors_mark():
    pathlib.Path("run#3.pt").touch()
    assert split_selector("run#3.pt") == (pathlib.Path("run#3.pt"), None)
    assert split_selector("run#3.pt#ema.model") == (pathlib.Path("run#3.pt"), "ema.model")
    assert split_selector("run#3/last.pt") == (pathlib.Path("run#3/last.pt"), None)


@pytest.mark.parametrize("paths", [b"pathlib._local\nPosixPath", b"pathlib\nWindowsPath"])
def test_hyperparameters_of_other_versions_and_systems_do_not_matter(paths):
    source = network()
    settings = argparse.Namespace(
        data=pathlib.Path("a"), rate=np.float64(1), flag=np.True_, counts=np.arange(3, dtype="i4")
    )
    torch.save({"model": source.state_dict(), "settings": settings}, "new.pt")
    with zipfile.ZipFile("new.pt") as new, zipfile.ZipFile("other.pt", "w") as other:
        for name in new.namelist():
            content = new.read(name)
            if name.endswith("data.pkl"):
                here = f"{pathlib.PosixPath.__module__}\nPosixPath".encode()
                assert here in content and b"numpy._core" in content
                content = content.replace(b"numpy._core", b"numpy.core").replace(here, paths)
            other.writestr(name, content)
    with torch.serialization.safe_globals([np.dtype]):
        allowed = set(torch.serialization.get_safe_globals())
        load_weights(model := network(), "other.pt")
        assert set(torch.serialization.get_safe_globals()) == allowed
    assert torch.equal(model(IMAGES), source(IMAGES))


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
@pytest.mark.parametrize("zipped", [False, True])
def test_a_truncated_file_is_called_damaged(kept, zipped):
    path = pathlib.Path("w.pt")
    torch.save(network().state_dict(), path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match="is damaged"):
        load_weights(network(), path)
