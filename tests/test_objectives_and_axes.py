import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bitexp
from bitexp.analysis.pareto import pareto_front
from bitexp.settings.dropout import DropoutSettings
from bitexp.settings.objectives import Objective
from bitexp.settings.recipes import read_recipe, with_recipe
from bitexp.settings.train import TrainSettings
from bitexp.settings.values import Span


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=12))
def test_the_front_is_optunas(rows):
    study = optuna.create_study(directions=["maximize", "minimize", "maximize"])
    study.add_trials(optuna.create_trial(values=list(row)) for row in rows)
    trials = [bitexp.Record(metrics=dict(zip("abc", row, strict=True))) for row in rows]
    objectives = list(map(Objective, "abc", ["max", "min", "max"]))
    front = [
        tuple(t.metrics.values()) for t in pareto_front([bitexp.Record(), *trials], objectives)
    ]
    assert sorted(front) == sorted({tuple(trial.values) for trial in study.best_trials})
    assert front[0][0] == max(row[0] for row in rows)


def test_objectives_have_their_usual_directions_and_replace_a_recipes():
    def objectives(**values):
        settings = DropoutSettings.parse(with_recipe("dropout", values))
        return list(map(str, settings.all_objectives))

    assert objectives(objective="smearing") == ["highest smearing"]
    assert objectives(config="front", objective="h_c") == ["highest h_c"]
    both = {"config": "most-robust", "objectives": "accuracy,h_c"}
    assert objectives(**both) == ["highest accuracy", "lowest h_c"]
    assert objectives(**both, directions="min,max") == ["lowest accuracy", "highest h_c"]
    for wrong in ({"directions": "min"}, {"direction": "min"}, {"objectives": "h_c,h_c"}):
        with pytest.raises(bitexp.InputError, match="objectives"):
            objectives(**both | wrong)


@pytest.mark.usefixtures("unrendered")
def test_an_image_search_takes_several_objectives(client, small_model, photos):
    table, study, _ = bitexp.fiedler_sweep(
        **small_model | {"data": photos, "groups": "tench,goldfish", "layers": "last"},
        **{"k": "1..32", "sampler": "tpe", "trials": 3},
        objectives="fiedler_accuracy,k",
    )
    assert set(table["k"][table["side"] == "test"]) == {t.params["k"] for t in study.best_trials}


def parsed(axes):
    return TrainSettings.parse({"data": "d", "module": "m", "sampler": "tpe", "axes": axes})


def arguments(settings):
    return repr({axis.name: list(map(axis.argument, axis.values)) for axis in settings.axes})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("decay=0,1e-3; width=16,32", {"decay": [0.0, 0.001], "width": [16, 32]}),
        (" e = [8/255, 1] ;", {"e": [8 / 255, 1.0]}),
        ("rate=1.0, 2.0", {"rate": [1.0, 2.0]}),
        ("norm=true,False; clip=none,0.5", {"norm": [True, False], "clip": [None, 0.5]}),
        ('name="a;b", relu, 3x3', {"name": ["a;b", "relu", "3x3"]}),
    ],
)
def test_axes_as_text_have_their_types_and_read_back(text, expected):
    settings = parsed(text)
    assert arguments(settings) == arguments(parsed(expected)) == repr(expected)
    if "a;b" not in text:
        assert arguments(parsed(settings.typed()["axes"])) == repr(expected)


def test_ranges_objects_and_recipes(tmp_path):
    whole, wide = parsed("width=16..64; decay=1e-5..0.1").axes
    assert repr(whole.values) == repr(Span(16, 64)) and not whole.is_logarithmic
    assert wide.is_logarithmic
    (axis,) = parsed({"shape": [(8, 4), len, lambda: 0, lambda: 1]}).axes
    assert axis.values == ("(8, 4)", "len", "function 3", "function 4")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("axes:\n  width:\n    - 1\n    - 500\n  kind: [a, 'b, c']\n")
    axes = read_recipe(recipe)["axes"]
    assert arguments(parsed(axes)) == repr({"width": [1, 500], "kind": ["a", "b, c"]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("width=1,500", "ambiguous"),
        ("decay=0,001", "comma"),
        ("a=1,2 b=3", "semicolon"),
        ("a=1; a=2", "twice"),
        ("decay", "no values"),
        ("learning-rate=1", "cannot name an argument"),
    ],
)
def test_unclear_axes_are_refused(text, message):
    with pytest.raises(bitexp.InputError, match=message):
        parsed(text)
