"""Inputs on which a number would mean nothing: it is withheld, or its cause is named."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import artifact

import bitexp
from bitexp.analysis.labels import label_mismatch


@pytest.fixture(scope="module")
def data(pixels, digits):
    return pixels[-200:], digits[1][-200:]


def test_five_images_a_class_give_no_fiedler_accuracy(client, small_model, photos, cnn, data):
    table, study, run_id = bitexp.fiedler_sweep(**small_model, data=photos, images_per_class=5)
    assert "fiedler_accuracy" not in table and table["notes"].str.contains("not enough data").all()
    assert {trial.state.name for trial in study.trials} == {"PRUNED"}
    assert "not enough data" in artifact(client, run_id, "report.html").read_text()
    rows = np.concatenate([np.flatnonzero(data[1] == digit)[:5] for digit in range(10)])
    record = bitexp.analyse_model(cnn, data[0][rows], data[1][rows], measures="fiedler")
    assert "fiedler_accuracy" not in record.metrics and "not enough data" in record.notes[0]


def test_a_collapsed_network_gets_no_smearing_and_no_h_c(cnn, data):
    collapsed = copy.deepcopy(cnn)
    collapsed.conv3.weight.data.zero_()
    record = bitexp.analyse_model(collapsed, *data, layers="last")
    assert not {"smearing", "h_c"} & set(record.metrics)
    assert record.metrics["fiedler_accuracy"] == record.metrics["fiedler_chance_accuracy"]
    assert any("for every image: it has collapsed" in note for note in record.notes)


def test_shifted_labels_get_no_robustness(cnn, data):
    images, shifted = data[0], (data[1] + 1) % 10
    record = bitexp.analyse_model(cnn, images, shifted, epsilons=[0.1])
    assert not {"accuracy", "robustness", "h_c"} & set(record.metrics)
    assert sum("not in the order of the model's outputs" in note for note in record.notes) == 3
    assert {"fiedler_accuracy", "smearing"} <= set(record.metrics)
    with pytest.warns(UserWarning, match="not in the order"):
        bitexp.fgsm_accuracy(cnn, images, shifted, [0])


@given(st.integers(0, 99), st.integers(2, 10), st.integers(6, 300))
def test_right_or_random_predictions_are_no_mismatch(seed, classes, count):
    rng = np.random.default_rng(seed)
    labels, guesses = rng.integers(classes, size=(2, count))
    assert label_mismatch(labels, np.where(rng.random(count) < 0.7, labels, guesses)) is None
    assert label_mismatch(labels, np.zeros(count, int)) is None
    assert count < 60 or label_mismatch(labels, guesses) is None


def test_separating_k_is_absent_where_nothing_separates(client, small_model, photos):
    settings = small_model | {"data": photos, "config": "smallest-k", "trials": 8}
    with pytest.raises(bitexp.SweepError, match=r"no winner.*do not separate"):
        bitexp.fiedler_sweep(**settings, groups="tench+52,1+53;", layers=1, k="1..2", separation=1)
    table = bitexp.fiedler_sweep(
        **small_model, data=photos, k="1,30", layers="last", separation=0.6
    ).table
    assert table["separating_k"].fillna(0).tolist() == [0, 30]


@pytest.mark.parametrize("name", ["mean", "std"])
def test_a_normalisation_on_the_scale_of_255_is_refused(cnn, data, name):
    given = {name: "123.675,116.28,103.53"}
    for call in (
        lambda: bitexp.fiedler_sweep(data="anywhere", **given),
        lambda: bitexp.extract_bits(cnn, data[0], **given),
        lambda: bitexp.analyse_model(cnn, *data, **given),
    ):
        with pytest.raises(bitexp.InputError, match=r"0 to 255, this is 0\.485,0\.456,0\.406"):
            call()


def test_every_function_has_one_rule_for_the_pixel_range(cnn, data):
    images, labels = data[0][:40], data[1][:40]
    calls = (
        lambda x: bitexp.fgsm_accuracy(cnn, x, labels, [0.1])[0],
        lambda x: bitexp.pgd_accuracy(cnn, x, labels, [0.1])[0],
        lambda x: bitexp.analyse_model(cnn, x, labels, measures="robustness").metrics["robustness"],
    )
    for call in calls:
        assert call(torch.where(images == 0, -1e-4, images)) == call(images)
        with pytest.raises(bitexp.InputError, match=r"must lie in \[0, 1\]"):
            call(torch.where(images == 0, -0.01, images))
