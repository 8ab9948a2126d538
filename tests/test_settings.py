import os
import tomllib
import typing

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

import bitexp
from bitexp import InputError
from bitexp.cli.parser import parse
from bitexp.errors import redact
from bitexp.registry import EXPERIMENTS
from bitexp.settings.dropout import DropoutSettings
from bitexp.settings.images import DetectSettings, FiedlerSettings
from bitexp.settings.recipes import bundled_recipes, with_recipe
from bitexp.settings.values import Span
from bitexp.store import Store

CLEAN = {"data": "x", "attacks": ["fgsm", "cw"], "epsilons": [2 / 255, 0.1], "k": [1000], "seed": 3}


def from_text(tmp_path, text, **overrides):
    (tmp_path / "recipe.yaml").write_text(text, newline="")
    return DetectSettings.parse(with_recipe("detect", {"config": "recipe.yaml", **overrides}))


@pytest.mark.parametrize(
    "text",
    [
        "data: x\nattacks: [fgsm, cw]\nepsilons: [2/255, 0.1]\nk: [1000]\nseed: 3\n",
        "\ufeffdata: x\r\nattacks: fgsm, cw\r\nepsilons: 2/255, 1e-1\r\nk: 1e3\r\nseed: 3",
        "data:\tx\nattacks:\n\t- fgsm\n\t- cw\nepsilons: 2 / 255\t.1\nk: '1000'  # bits\nseed: "
        "3\nlabels:\n",
        '---\n{"data": "x", "attacks": "fgsm,cw,", '
        '"epsilons": "[2/255,0.10]", "k": 1000.0, "seed": 3}',
    ],
)
def test_recipes_as_people_save_them(tmp_path, text):
    assert from_text(tmp_path, text) == DetectSettings.parse(CLEAN)
    assert from_text(tmp_path, text, k="7").k == (7,)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("data: x\nepsilon: 0.1", "did you mean 'epsilons'"),
        ("data: x\nk: 1\nk: 2", "line 3: k is set twice"),
        ("data: x\nk: 2,048", "a comma separates values"),
        ("data: x\nepsilons: 1/0", "like 0.1"),
        ("data: x\nepsilons: nan", "epsilons"),
        ("data: x\nk: 1..9", "needs --sampler tpe"),
        ("data: x\nk: [[1]]", "flat list"),
        ("data: x\nattacks: fsgm", "did you mean 'fgsm'. choices: fgsm, pgd"),
        ("k: 1", "data is required"),
        ("k: " + "[" * 5000, "not valid YAML"),
        ("#" * 200_000, "larger than"),
        ("just words", "setting: value"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_recipes_name_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        from_text(tmp_path, text)


def test_a_recipes_relative_path_is_the_one_beside_it_or_an_error(tmp_path):
    (tmp_path / "study" / "images").mkdir(parents=True)
    (tmp_path / "study" / "r.yaml").write_text("data: images")
    assert with_recipe("detect", {"config": "study/r.yaml"}) == {
        "data": str(tmp_path / "study" / "images")
    }
    (tmp_path / "images").mkdir()
    with pytest.raises(InputError, match="could mean"):
        with_recipe("detect", {"config": "study/r.yaml"})


@given(
    st.lists(
        st.floats(0, 0.99) | st.integers(0, 250).map(lambda level: level / 255),
        min_size=1,
        max_size=5,
    )
)
def test_logged_settings_read_back_exactly(rates):
    settings = DropoutSettings.parse({"rates": np.array(rates)})
    assert DropoutSettings.parse(settings.typed()) == settings


def test_ranges_protocols_and_groups():
    assert DropoutSettings.parse({"rates": "0 .. 0.3", "sampler": "tpe"}).rates == Span(0, 0.3)
    described = DropoutSettings.parse({"protocol": "described", "dropout_on": "input"})
    assert (described.output, described.dropout_on, described.dropout_repeats) == (
        "sigmoid",
        "input",
        1,
    )
    groups = [
        FiedlerSettings.parse({"data": "x", "groups": g}).groups
        for g in (["a", "b"], ["a,b", "c,d"])
    ]
    assert groups == ["a,b", "a,b;c,d"]


@pytest.mark.parametrize("name", bundled_recipes())
def test_bundled_recipes_are_valid(name):
    kind = name.partition("/")[0]
    values = with_recipe(kind, {"config": f"projects/{name}.yaml", "data": "x"})
    assert len(values) > 1 and EXPERIMENTS[kind].settings.parse(values).data == "x"


def test_mlproject_and_conda_yaml_are_in_step():
    project = yaml.safe_load((ROOT / "MLproject").read_text())
    assert set(project["entry_points"]) == {"main", "demo", *EXPERIMENTS}
    for kind, registration in EXPERIMENTS.items():
        launch = project["entry_points"][kind]["command"].split()[3:]
        for name in registration.settings.model_fields:
            assert parse([*launch, f"--{name}", "a_b"]) == {
                "launched": True,
                "command": kind,
                name: "a_b",
            }
    package = tomllib.loads((ROOT / "pyproject.toml").read_text())
    conda = yaml.safe_load((ROOT / "conda.yaml").read_text())
    assert conda["dependencies"][-1]["pip"] == package["project"]["dependencies"]
    folders = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for path in (ROOT / "bitexp").rglob("__init__.py")
    }
    assert set(package["tool"]["setuptools"]["packages"]) == folders | {"bitexp.projects"}


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@db/x",
        "http://me:a/hunter2@host",
        "https://hunter2@host",
        "db://h?password=hunter2&x=1",
    ],
)
def test_credentials_are_redacted(url):
    assert "hunter2" not in redact(f"cannot open {url} today")


def test_the_store_takes_only_whole_entries_and_clears_only_its_own(tmp_path):
    store, array = Store(tmp_path), np.arange(12).reshape(3, 4).T
    store.put("abc", {"a": array}, {"b": 1})
    arrays, data = store.get("abc")
    assert np.array_equal(arrays["a"], array) and data == {"b": 1} and "abc" in store
    for size in (os.stat(store.path("abc")).st_size - 1, 20, 0):  # noqa: PTH116
        os.truncate(store.path("abc"), size)
        assert "abc" not in store
    (tmp_path / "thesis.tex").touch()
    store.clear()
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("kind", list(EXPERIMENTS))
def test_editors_see_every_setting_of_a_sweep(kind):
    function = bitexp.training_sweep if kind == "train" else getattr(bitexp, f"{kind}_sweep")
    (declared,) = typing.get_args(typing.get_type_hints(function)["settings"])
    assert set(declared.__annotations__) == {"config", *EXPERIMENTS[kind].settings.model_fields}
