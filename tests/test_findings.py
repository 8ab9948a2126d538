"""The sentences that reports open with, on results whose truth is known."""

import html
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image

import bitexp
from bitexp.cli import main
from bitexp.records import Record
from bitexp.reports import detect_findings, replicate_findings
from bitexp.reports.document import Report, Section
from bitexp.reports.networks import Layout
from bitexp.reports.page import page_html
from bitexp.tracking.views import description


def trial_of(rate, robustness, control):
    noise = np.linspace(-0.004, 0.004, 6)
    learnt = {"finished": 1, "converged": 1, "test_accuracy": 0.9, "control_test_accuracy": 0.9}
    networks = [
        Record(metrics=learnt | {"robustness": robustness + n, "control_robustness": control + n})
        for n in noise
    ]
    return Record(params={"rate": rate}, children=networks)


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ((0.18, 0.23), "falls from 0.230 to 0.180 (rate 0 to 0.3), but not after equal training."),
        ((0.30, 0.28), "rises from 0.230 to 0.300 (rate 0 to 0.3), also after equal training."),
        ((0.231, 0.1), "shows no clear change, from 0.230 to 0.231 (rate 0 to 0.3)."),
    ],
)
def test_a_trend_is_stated_only_if_its_interval_excludes_zero(last, expected):
    layout = Layout.of([trial_of(0.3, *last), trial_of(0, 0.23, 0.23)])
    assert replicate_findings.findings(layout)[0] == f"FGSM robustness {expected}"


def test_detection_is_judged_against_every_baseline_and_its_control():
    def trial(auroc, squeezing):
        metrics = {
            "svm_auroc": auroc,
            "latent_auroc": 0.7,
            "noise_flagged": 0.5,
            "attack_success": 1,
        }
        tags = {"bitexp.verdict": "bits better", "bitexp.verdict.squeezing": squeezing}
        return Record(params={"features": "selected"}, metrics=metrics, tags=tags)

    found = detect_findings.findings([trial(0.9, "bits better"), trial(0.8, "squeezing better")])
    assert found[:2] == [
        "Selected bits reach AUROC 0.80\N{EN DASH}0.90 (embedding 0.70) and flag 50% of noise "
        "twins.",
        "They beat every baseline in 1 of 2 trials, and in some fall behind feature squeezing.",
    ]


@given(st.text("ab <>[]()*_`&#!:/.w\\|@", max_size=30))
def test_a_users_text_stays_text_in_a_description(text):
    shown, links = description(text, {"Report": "#/a"}).split("\n\n")
    assert html.unescape(shown) == " ".join(text.split()) and links == "[Report](#/a)"
    assert not re.search(r"[][<>*_`\\|]|://|www\.", shown)


def test_a_wide_table_is_split_and_loses_no_cell():
    row = {"name": "<b>x</b>"} | {f"c{n}": f"0.{n:03} [0.100, 0.900]" for n in range(12)}
    page = page_html(Report(Record(), [Section("wide", "Wide", table=[row])]), {})
    assert page.count("&lt;b&gt;x") == page.count("<table>") > 1 and "<b>" not in page
    assert [page.count(f">0.{n:03} [") for n in range(12)] == [1] * 12


def test_a_notebook_shows_a_result_and_its_figures_are_drawn_once(client, photos, monkeypatch):
    settings = {"model": "digits-cnn", "data": photos, "layers": "1,6", "k": 50, "quiet": True}
    result = bitexp.fiedler_sweep(**settings)
    table, _, run_id = result
    shown = result._repr_html_()
    assert shown.count("<img") == 1 and "<th>Fiedler accuracy</th>" in shown
    low, high = table["fiedler_accuracy"]
    assert high > low + 0.2 and f"from {low:.0%} at layer 1 to {high:.0%} at layer 6" in shown
    assert client.get_run(run_id).info.run_name.endswith("8 groups k=50")
    monkeypatch.delattr(Figure, "savefig")
    assert bitexp.fiedler_sweep(**settings)._repr_html_() == shown
    with pytest.raises(AttributeError, match="savefig"):
        bitexp.fiedler_sweep(**settings | {"layers": "6"})


def test_a_console_line_stays_short_with_many_groups(client, tmp_path, capsys, unrendered, digits):
    for index, image in enumerate(digits[0][:240]):
        (folder := tmp_path / "many" / f"a long class name {index % 40}").mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).save(folder / f"{index}.png")
    assert (
        main(["fiedler", "--model", "digits-cnn", "--data", "many", "--layers", "last", "--k", "9"])
        == 0
    )
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 300
