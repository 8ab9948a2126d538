import copy
import subprocess
import sys

import lightning.pytorch as pl
import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from support import SmallCnn, ViewingCnn, artifact, fitted, mlp
from torch import nn

import bitexp

EPSILONS = [0, 0.05, 0.2]
OPTIONS = {"epsilons": EPSILONS, "class_pairs": 2, "k": 200}


@pytest.fixture(scope="module")
def data(pixels, digits):
    return pixels[-250:].numpy(), digits[1][-250:]


def evaluate(model, form, images, labels, **arguments):
    with mlflow.start_run(experiment_id=mlflow.create_experiment(form)) as run:
        logged = mlflow.pytorch.log_model(
            model,
            name="model",
            serialization_format=form,
            input_example=images[:2],
            pip_requirements=[],
        )
        result = mlflow.models.evaluate(
            logged.model_uri,
            images.reshape(len(images), -1),
            targets=labels,
            model_type="classifier",
            **arguments,
        )
    return result.metrics, run.info.run_id


@pytest.mark.parametrize("kind", ["cnn", "mlp"])
def test_the_evaluator_in_both_formats_equals_the_plain_functions(
    client, cnn, pixels, digits, data, kind
):
    model = cnn if kind == "cnn" else fitted(mlp, pixels[:3000], digits[1][:3000])
    (exported, run_id), (pickled, _) = (
        evaluate(model, form, *data, evaluators="bitexp", evaluator_config=OPTIONS)
        for form in ("pt2", "pickle")
    )
    assert exported == pytest.approx(pickled, abs=1e-3)
    assert client.get_run(run_id).data.metrics == exported and {
        "svm_auroc",
        "noise_flagged",
    } <= set(exported)
    assert client.get_run(run_id).data.params["bitexp.k"] == str(OPTIONS.get("k", 1000))
    figures = {path.stem for path in artifact(client, run_id, "bitexp/figures").glob("*.png")}
    assert figures >= {"robustness", "fiedler", "detection", "smearing", "h_c", "selected_bits"}
    assert exported["robustness"] == pytest.approx(
        bitexp.fgsm_accuracy(model, *data, EPSILONS).mean()
    )
    assert exported["pgd_robustness"] == pytest.approx(
        bitexp.pgd_accuracy(model, *data, EPSILONS).mean()
    )
    assert exported["h_c"] == pytest.approx(bitexp.hessian_correlation(model, *data), abs=1e-6)


def test_smearing_and_fiedler_equal_the_plain_functions(pixels, digits, data):
    model, (images, labels) = fitted(mlp, pixels[:3000], digits[1][:3000]), data
    record = bitexp.analyse_model(
        model, *data, measures="smearing,fiedler", groups="3+5,1", k=10, relay_layer=".1"
    )
    test = np.isin(np.arange(250), record.arrays["relay_rows"])
    hidden = model[:2](torch.from_numpy(images)).detach()[test][:, record.arrays["relay_units"]]
    assert record.metrics["smearing"] == pytest.approx(
        bitexp.smearing(bitexp.relay_matrix(hidden, labels[test]))
    )
    assert (record.metrics["smearing_nodes"], record.metrics["smearing_images"]) == (20, test.sum())
    bits, used = bitexp.extract_bits(model, images)["2"], np.isin(labels, [1, 3, 5])
    columns = bitexp.select_bits(bits[used & ~test], labels[used & ~test] == 1, 10)
    agreement = np.mean(
        bitexp.fiedler_partition(bits[used & test].take(columns)).labels
        == (labels[used & test] == 1)
    )
    assert record.metrics["fiedler_accuracy_layer_1"] == pytest.approx(
        max(agreement, 1 - agreement)
    )


def test_the_evaluator_runs_when_named_and_only_then(client, pixels, digits, data):
    model, flat = (
        fitted(lambda: mlp(nn.Identity), pixels, digits[1]),
        (data[0].reshape(250, -1), data[1]),
    )
    metrics, run_id = evaluate(model, "pt2", *flat, evaluators="bitexp")
    assert {"fgsm_accuracy_8_255", "smearing", "h_c"} <= set(
        metrics
    ) and "fiedler_accuracy" not in metrics
    assert (
        "fiedler skipped: the model has no hidden gate"
        in client.get_run(run_id).data.tags["bitexp.notes"]
    )
    with mlflow.start_run(experiment_id=mlflow.create_experiment("unrelated")):
        table = {
            "data": pd.DataFrame({"y": [0, 1, 1], "p": [0, 1, 0]}),
            "targets": "y",
            "predictions": "p",
        }
        assert "robustness" not in mlflow.models.evaluate(**table, model_type="classifier").metrics


def test_imports_are_light():
    code = (
        "import sys, bitexp, bitexp.cli.parser as p; p.build_parser().format_help(); "
        "assert not {'torch', 'mlflow', 'numpy'} & set(sys.modules); "
        "import bitexp.evaluator; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    code = "import sys, mlflow; assert 'bitexp' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_users_model_is_left_as_it_was(cnn, data):
    model = copy.deepcopy(cnn).train()
    model.drop.eval()
    model.fc1.bias.grad = torch.ones(32)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert "svm_auroc" in bitexp.analyse_model(model, *data, **OPTIONS).metrics
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [name for name, module in model.named_modules() if not module.training] == ["drop"]
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["fc1.bias"]
    assert all(p.requires_grad and p.is_contiguous() for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_other_forms_of_the_same_input_give_the_same_numbers(cnn, data):
    def metrics(model, images, labels, **options):
        return bitexp.analyse_model(
            model, images, labels, measures="robustness,smearing,h_c", epsilons=[0.1], **options
        ).metrics

    images, labels = data
    names, scaled = np.array(list("jihgfedcba")), copy.deepcopy(cnn)
    scaled.conv1.weight.data /= 256
    expected = pytest.approx(metrics(cnn, *data), abs=1e-5)
    assert (
        metrics(cnn, images.astype(np.float64).transpose(0, 2, 3, 1), labels.astype(float))
        == expected
    )
    assert (
        metrics(
            cnn, images.reshape(250, -1), names[labels], input_shape=(1, 28, 28), class_names=names
        )
        == expected
    )
    assert metrics(cnn, (images * 255).round().astype(np.uint8), labels.astype(object)) == expected
    with torch.inference_mode():
        assert metrics(cnn, *data) == expected
    assert metrics(scaled, images * 256, labels, pixel_range=(0, 256)) == expected


def test_bad_input_names_its_cause(cnn, data):
    images, labels = data
    for arguments, options, cause in (
        ((cnn, images * 255, labels), {}, "set pixel_range"),
        ((cnn, images * np.nan, labels), {}, "NaN"),
        ((nn.Sequential(cnn, nn.Softmax(1)), *data), {}, "probabilities"),
        ((cnn, images, labels.astype(str)), {}, "set class_names"),
        ((cnn, images.reshape(250, -1), labels), {}, "set input_shape"),
        ((cnn, *data), {"layers": "conv1"}, "no gate fires"),
        ((cnn, *data), {"relay_layer": "fc3"}, "did you mean 'fc"),
        ((cnn, *data), {"groups": "1,cat"}, "unknown class"),
        ((cnn, *data), {"epsilon": 0.1}, "did you mean 'epsilons'"),
    ):
        with pytest.raises(bitexp.InputError, match=cause):
            bitexp.analyse_model(*arguments, **options)


def test_channels_last_images_are_not_scrambled_by_input_shape():
    torch.manual_seed(0)
    model, images, labels = ViewingCnn(), torch.rand(20, 3, 28, 28), np.arange(20) % 3
    given = bitexp.analyse_model(
        model, images.permute(0, 2, 3, 1), labels, input_shape=(3, 28, 28), measures="h_c"
    )
    assert given.metrics["h_c"] == pytest.approx(bitexp.hessian_correlation(model, images, labels))


@pytest.mark.parametrize(
    ("layer", "cause"), [(nn.Dropout(), "random"), (nn.BatchNorm2d(1), "updates its buffers")]
)
def test_a_model_exported_in_training_mode_is_refused_and_unharmed(data, layer, cause):
    example = (torch.from_numpy(data[0][:2]),)
    exported = torch.export.export(nn.Sequential(layer, mlp()), example).module()
    state = copy.deepcopy(exported.state_dict())
    for function in (bitexp.analyse_model, bitexp.hessian_correlation):
        with pytest.raises(bitexp.InputError, match=cause):
            function(exported, *data)
    torch.testing.assert_close(exported.state_dict(), state, rtol=0, atol=0)


class UnusualHead(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.body, self.auxiliary, self.masked = mlp(), nn.Linear(10, 2), masked

    def forward(self, x):
        logits = self.body(x) / 2
        self.auxiliary(logits)
        if self.masked:
            logits[:, 5:] = -1e9
        return logits


def test_measures_follow_the_way_to_the_logits_or_say_that_they_cannot(data):
    plain, masked = (
        bitexp.analyse_model(UnusualHead(m), *data, measures="smearing,h_c") for m in (False, True)
    )
    assert plain.tags == {
        "bitexp.relay_layer": "the input of body.5",
        "bitexp.h_c_layers": "body.1, body.3, body.5",
    }
    assert "h_c" not in masked.metrics and "cannot follow" in masked.notes[0]


def test_two_classes_skip_smearing_alone(cnn, data):
    record = bitexp.analyse_model(cnn, data[0][data[1] < 2], data[1][data[1] < 2])
    assert {"robustness", "fiedler_accuracy", "h_c"} <= set(record.metrics)
    assert any(note.startswith("smearing skipped: smearing needs three") for note in record.notes)


class Learner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = SmallCnn()

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.003)


@pytest.mark.filterwarnings("ignore")
def test_the_callback_logs_and_changes_nothing(client, pixels, digits, data):
    def train(*callbacks):
        torch.manual_seed(0)
        learner, dataset = (
            Learner(),
            torch.utils.data.TensorDataset(pixels[:256], torch.from_numpy(digits[1][:256])),
        )
        options = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "accelerator": "cpu",
        }
        pl.Trainer(max_epochs=3, callbacks=list(callbacks), **options).fit(
            learner, torch.utils.data.DataLoader(dataset, 64, shuffle=True)
        )
        return learner.state_dict()

    callback = bitexp.BitexpCallback(*data, epochs=[1, 2], **OPTIONS)
    with mlflow.start_run(experiment_id=mlflow.create_experiment("training")) as run:
        torch.testing.assert_close(train(callback), train(), rtol=0, atol=0)
    history = client.get_metric_history(run.info.run_id, "bitexp/h_c")
    assert [(m.step, m.value) for m in history] == [
        (4 * epoch - 1, callback.records[epoch].metrics["h_c"]) for epoch in (1, 2)
    ]


@pytest.mark.usefixtures("unrendered")
def test_an_export_is_evaluated_on_a_gpu_host_and_twice_in_one_run(client, cnn, data, monkeypatch):
    monkeypatch.setenv("MLFLOW_DEFAULT_PREDICTION_DEVICE", "cuda")
    images, labels = np.asarray(data[0][:60]), data[1][:60]
    with mlflow.start_run(experiment_id=client.create_experiment("twice")) as run:
        uri = mlflow.pytorch.log_model(cnn, input_example=images[:2], pip_requirements=[]).model_uri
        for seed in (1, 2, 1):
            mlflow.models.evaluate(
                uri,
                images.reshape(60, -1),
                targets=labels,
                model_type="bitexp",
                model_config={"device": "cpu"},
                evaluator_config={"measures": "accuracy", "seed": seed},
            )
    seeds = {k: v for k, v in client.get_run(run.info.run_id).data.params.items() if "seed" in k}
    assert seeds == {"bitexp.seed": "1", "bitexp_2.seed": "2"}
