import copy
import importlib
import logging
import sys

import mlflow
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from bitexp.errors import InputError
from bitexp.models.zoo import describe, fetch

NETWORK = """
from torch import nn

class Network(nn.Module):
    def forward(self, images):
        from saved_parts.factor import FACTOR
        return FACTOR * images
"""


def save_with_code(folder, factor):
    (folder / "saved_parts").mkdir(parents=True)
    (folder / "saved_parts" / "factor.py").write_text(f"FACTOR = {factor}")
    (folder / "saved_network.py").write_text(NETWORK)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        mlflow.pytorch.save_model(
            importlib.import_module("saved_network").Network(),
            folder / "model",
            serialization_format="pickle",
            pip_requirements=[],
            code_paths=[str(folder / "saved_network.py"), str(folder / "saved_parts")],
        )
    del sys.modules["saved_network"]
    return str(folder / "model")


def test_mlflow_models_each_run_their_own_code(tmp_path, monkeypatch):
    folders = [save_with_code(tmp_path / str(factor), factor) for factor in (2, 3)]
    monkeypatch.setitem(sys.modules, "saved_network", own := object())
    before = list(sys.path), list(sys.meta_path)
    doubling, tripling = (fetch(folder, None) for folder in folders)
    assert [copy.deepcopy(each.network)(1) for each in (doubling, tripling, doubling)] == [2, 3, 2]
    assert tripling.code != doubling.code == fetch(folders[0], None).code
    assert (sys.path, sys.meta_path) == before
    assert sys.modules["saved_network"] is own and "saved_parts" not in sys.modules


def test_a_live_networks_code_covers_its_methods_and_attributes():
    def scaled(double):
        class Scaled(nn.Module):
            forward = (lambda _, images: 2 * images) if double else (lambda _, images: 3 * images)

        return Scaled()

    assert describe(scaled(True)).code == describe(scaled(True).eval()).code
    assert describe(scaled(True)).code != describe(scaled(False)).code
    assert describe(nn.LeakyReLU(0.1)).code != describe(nn.LeakyReLU(0.2)).code
    graphs = [torch.fx.symbolic_trace(scaled(double)) for double in (True, False)]
    assert describe(graphs[0]).code != describe(graphs[1]).code
    assert describe(nn.ReLU()).framing is None


def test_a_fetch_leaves_logging_as_it_was(caplog):
    from huggingface_hub.utils import are_progress_bars_disabled

    caplog.set_level(logging.INFO, "huggingface_hub")
    bars_were_disabled = are_progress_bars_disabled()
    with pytest.raises(InputError, match="cannot load the model 'resnet49'"):
        fetch("resnet49", None)
    assert logging.getLogger("huggingface_hub").isEnabledFor(logging.INFO)
    assert are_progress_bars_disabled() == bars_were_disabled


def test_a_timm_folder_goes_to_timm(tmp_path):
    source = timm.create_model("test_resnet", num_classes=2).eval()
    timm.models.save_for_hf(
        source, tmp_path, model_config={"label_names": ["cat", "dog"]}, safe_serialization=True
    )
    published, images = fetch(str(tmp_path), None), torch.rand(1, 3, 32, 32)
    assert torch.equal(published.network(images), source(images))
    assert (published.class_names, published.framing) == (["cat", "dog"], describe(source).framing)
    save_file(timm.create_model("test_resnet", num_classes=3).state_dict(), "w.safetensors")
    assert fetch(str(tmp_path), "w.safetensors").class_names is None
    assert describe(timm.create_model("test_resnet", in_chans=1)).mean is None
    assert describe(timm.create_model("test_vit", img_size=(32, 48))).framing.width == 48
