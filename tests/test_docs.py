"""The manual's examples and commands, run on small stand-ins for their data."""

import doctest
import os
import re
import shlex
import subprocess
import sys

import mlflow
import pytest
import torch
from support import ROOT, flags, runs

import bitexp
import bitexp.bits.detector
import bitexp.bits.packed
import bitexp.models.stack.remedies
from bitexp.cli import main
from bitexp.cli.parser import parse
from bitexp.registry import EXPERIMENTS
from bitexp.settings.measures import AnalysisOptions
from bitexp.settings.recipes import read_recipe, with_recipe

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

BRIEF_ATTACKS = {"cw_rounds": 1, "cw_steps": 1, "adaptive_images": 2, "adaptive_steps": 1}
BRIEF_ATTACKS |= {"pgd_steps": 1, "apgd_steps": 1, "ddn_steps": 2}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def commands():
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    # The UI and the cluster need servers, and have tests of their own.
    return [
        line
        for line in lines
        if line.startswith("bitexp ") and not re.search(" ui|--scheduler", line)
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem
)
def test_python_examples_run(client, page, capsys):
    mlflow.set_experiment(experiment_id=client.create_experiment("examples"))
    try:
        exec("\n".join(blocks(page, "python")), {"__name__": "example"})
    finally:
        mlflow.set_experiment(experiment_id="0")
        del os.environ["MLFLOW_EXPERIMENT_ID"]
    printed = capsys.readouterr().out.splitlines()
    assert printed and all(line in page.read_text() for line in printed if line.startswith("| "))


@pytest.mark.parametrize("line", commands())
@pytest.mark.usefixtures("unrendered")
def test_commands_run(line, client, quick, small_model, photos, cnn, capsys):
    arguments = shlex.split(line.replace("photos/", str(photos)))[1:]
    kind, images = arguments[0], small_model | {"data": photos, "images_per_class": 12, "k": 8}
    if kind in EXPERIMENTS:
        given = with_recipe(kind, {k: v for k, v in parse(arguments).items() if k != "command"})
        EXPERIMENTS[kind].settings.parse(given)
        if kind == "dropout":
            small = {"data": quick["data"], "replicates": 1, "max_epochs": 1, "control_steps": 1}
            small |= {"strong_steps": 1}
            small |= {"epochs": 1} if "epochs" in given else {}
            small |= {
                name: "0,0.1" if name == "rates" else "4,18"
                for name in ("rates", "widths")
                if isinstance(given.get(name), list)
            }
        elif kind == "train":
            small = {"data": "mnist-5k", "replicates": 1, "epochs": 1, "strong_images": 10}
            small |= {"module": f"{ROOT}/projects/train/small_cnn.py:SmallCnn", "epsilons": 0.1}
            small |= {"batch_size": 500, "measures": "accuracy,robustness"}
        elif kind == "compare":
            small = {name: value for name, value in images.items() if name != "model"}
            small |= {"models": images["model"], "layers": "last", "epsilons": 0.1}
        else:
            small = images | {"layers": "last"} | (BRIEF_ATTACKS if kind == "detect" else {})
        if "evasive-epsilon" in arguments:
            # It needs ten fooled validation images, and the stand-in resists small epsilons.
            small |= {"images_per_class": 40, "epsilons": "64/255..96/255"}
        if "weights" in given:
            torch.save(cnn.state_dict(), small.setdefault("weights", "weights.pt"))
        arguments += flags(small | {"trials": 2})
    elif "RUN_ID" in arguments:
        arguments[1] = bitexp.detect_sweep(
            **images, features="selected", attacks="fgsm", epsilons=0.3
        ).run_id
    assert main(arguments) == 0, capsys.readouterr().err
    assert all(run.info.status == "FINISHED" for run in runs(client, "sweep"))
    assert capsys.readouterr().out


@pytest.mark.parametrize("choice", ["logging --repeats 1", "help --end-to-end"])
def test_the_benchmarks_print_rows_of_the_speed_page(choice):
    command = [sys.executable, "-m", "benchmarks", *choice.split()]
    header, _, row = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    page = (ROOT / "docs/speed.md").read_text()
    assert header in page and f"\n|{row.split('|')[1]}|" in page


def test_the_recipe_and_the_docstring_examples_hold(tmp_path):
    (recipe,) = blocks(ROOT / "docs/experiments.md", "yaml")
    (tmp_path / "recipe.yaml").write_text(recipe)
    assert (
        EXPERIMENTS["dropout"].settings.parse(read_recipe(tmp_path / "recipe.yaml")).replicates
        == 30
    )
    assert tuple(doctest.testmod(bitexp.bits.detector)) == (0, 2)
    assert tuple(doctest.testmod(bitexp.bits.packed)) == (0, 2)
    assert tuple(doctest.testmod(bitexp.models.stack.remedies)) == (0, 3)


def test_every_setting_is_documented_and_every_link_leads_somewhere():
    manual = "".join(page.read_text() for page in PAGES)
    for settings in [AnalysisOptions, *(each.settings for each in EXPERIMENTS.values())]:
        assert [name for name in settings.model_fields if f"`{name}`" not in manual] == []
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for target, anchor in re.findall(r"\]\(([^)#:]+)#?([^)]*)\)", prose):
            assert (page.parent / target).exists()
            if anchor:
                titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text().lower(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles
                ]
