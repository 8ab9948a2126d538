from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitexp import InputError
from bitexp.analysis.groups import parse_comparisons
from bitexp.data.imagenet import find_class
from bitexp.settings.dropout import DropoutSettings
from bitexp.settings.images import DetectSettings, FiedlerSettings
from bitexp.settings.measures import AnalysisOptions
from bitexp.settings.recipes import read_recipe

CLASSES = ["cat", "dog", "cat+dog", "tench, Tinca", "eel, small", "C", "C++", "a;b", '12" disc']
NAMES = st.text('ab ,;+"[]\t', min_size=1, max_size=5)


def recipe(text, path=Path("recipe.yaml")):
    path.write_text(f"data: x\n{text}")
    return read_recipe(path)


def comparisons(groups, classes=CLASSES):
    text = FiedlerSettings.parse({"data": "x", "groups": groups}).groups
    return parse_comparisons(text, classes, lambda name: find_class(name, classes))


@pytest.mark.parametrize(
    ("name", "text", "fix"),
    [
        ("k", "1,500", "write 1500 for one value, or '1, 500' for a list"),
        ("k", "1 500", "write 1500"),
        ("k", "1\u202f500", "write 1500"),
        ("k", "100,352", "write 100352"),
        ("k", "500, 1,500", "write 1500"),
        ("k", "500,1,500", "write 1500"),
        ("k", "[1,500, 2,500]", "write 1500"),
        ("k", "1..1,500", "write 1500"),
        ("k", "2,048", "write 2048"),
        ("k", "2.000", "write 2000 or 2"),
        ("epsilons", "0,1", r"write 0\.1 for one value, or '0, 1'"),
        ("epsilons", "1,5/255", r"write 1\.5/255"),
        ("epsilons", "0,1,0,1", r"write 0\.1"),
    ],
)
def test_what_may_be_one_number_is_refused_with_the_fix(name, text, fix):
    for values in ({"data": "x", name: text}, recipe(f"{name}: {text}")):
        with pytest.raises(InputError, match=fix):
            DetectSettings.parse(values)


@pytest.mark.parametrize(
    "text",
    [
        "1, 500",
        "[1, 500]",
        "[1,500]",
        "30,10",
        "50,100",
        "64,128",
        "100,300",
        "128,256",
        "10,100,1000",
        "10,50,100",
    ],
)
def test_plain_lists_are_lists(text):
    expected = tuple(map(int, text.strip("[]").split(",")))
    for values in ({"data": "x", "k": text}, recipe(f"k: {text}")):
        assert DetectSettings.parse(values).k == expected


def test_a_list_stands_where_the_single_number_could_not():
    settings = DropoutSettings.parse({"widths": "20,100", "weight_decays": "0,1e-4"})
    assert (settings.widths, settings.weight_decays) == ((20, 100), (0, 1e-4))
    options = AnalysisOptions.parse({"input_shape": "3,224,224", "pixel_range": "0,1"})
    assert (options.input_shape, options.pixel_range) == ((3, 224, 224), (0, 1))
    with pytest.raises(InputError, match=r"write 0\.1"):
        AnalysisOptions.parse({"epsilons": "0,1"})


@given(
    st.lists(st.integers(1, 30) | st.integers(100, 999), min_size=1, max_size=4),
    st.lists(st.sampled_from([0, 1, 0.5, 1e-5, 5 / 255]), min_size=1, max_size=3),
    st.lists(NAMES, max_size=3),
)
def test_logged_lists_read_back_exactly(k, epsilons, names):
    values = {"data": "x", "k": k, "epsilons": epsilons, "classes": names, "weights": names}
    settings = DetectSettings.parse(values)
    assert settings.classes == tuple(names)
    assert DetectSettings.parse(settings.typed()) == settings


def test_quotes_keep_a_name_whole():
    text, expected = '"tench, Tinca", 12" disc, 7" disc', ("tench, Tinca", '12" disc', '7" disc')
    assert DetectSettings.parse({"data": "x", "classes": text}).classes == expected
    assert AnalysisOptions.parse({"class_names": text}).class_names == expected


def test_weights_beside_a_recipe_may_have_commas(tmp_path):
    folder = tmp_path / "runs, old"
    folder.mkdir()
    files = [folder / "a.pt", folder / "b,c.pt"]
    for file in files:
        file.touch()
    for text in ('a.pt, "b,c.pt"', '[a.pt, "b,c.pt"]'):
        values = recipe(f"weights: {text}", folder / "recipe.yaml")
        assert DetectSettings.parse(values).weights == tuple(map(str, files))


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ('"tench, Tinca"+"c++", "a;b"', [(("tench, Tinca", "C++"), ("a;b",))]),
        ('c++,12" disc', [(("C++",), ('12" disc',))]),
        ("cat+dog,C", [(("cat+dog",), ("C",))]),
        (["tench, Tinca", "a;b"], [(("tench, Tinca",), ("a;b",))]),
        (["tench, Tinca", "eel, small"], [(("tench, Tinca",), ("eel, small",))]),
        (np.array(["cat", "dog"]), [(("cat",), ("dog",))]),
        ([["cat", "dog"], "eel, small"], [(("cat", "dog"), ("eel, small",))]),
        (
            [[["cat", "dog"], "C"], ["cat", "dog"]],
            [(("cat", "dog"), ("C",)), (("cat",), ("dog",))],
        ),
    ],
)
def test_any_class_can_be_named_in_groups(groups, expected):
    assert comparisons(groups) == expected


@given(st.lists(NAMES, min_size=3, max_size=3, unique=True))
def test_nested_lists_hold_names_as_they_are(names):
    assert comparisons([names[:2], names[2:]], names) == [(tuple(names[:2]), (names[2],))]


def test_nested_groups_in_recipes_and_options():
    groups = recipe('groups: [[cat, dog], ["eel, small"]]')["groups"]
    assert comparisons(groups) == [(("cat", "dog"), ("eel, small",))]
    text = AnalysisOptions.parse({"groups": [[3, 8], 1]}).groups
    assert parse_comparisons(text, list("138"), str) == [(("3", "8"), ("1",))]


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        ("eel, small,cat", "double quotes"),
        ("C+++cat,dog", "double quotes"),
        ([[], ["cat"]], "one or more classes"),
        ("", "needs 2 to"),
    ],
)
def test_groups_that_cannot_be_read_name_the_cause(groups, cause):
    with pytest.raises(InputError, match=cause):
        comparisons(groups)
