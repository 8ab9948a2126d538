"""A store with failed and reused trials and 1,300 networks, read back and seen in a browser."""

import os
import shutil
import subprocess
import warnings
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from support import artifact, command, free_port, running, runs, write_idx_set

import bitexp

pytestmark = pytest.mark.xdist_group("ui")

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory, empty_store, small_model, photos):
    folder = tmp_path_factory.mktemp("store")
    uri = f"sqlite:///{shutil.copy(empty_store, folder)}"
    images = np.random.default_rng(0).integers(256, size=(24, 2, 2))
    tiny = {"data": write_idx_set(folder / "tiny", images, np.arange(24) % 3, 12), "quiet": True}
    tiny |= {"widths": 2, "epochs": 1, "fgsm_epsilons": 0}
    (side := folder / "digits" / "val").parent.mkdir()
    side.symlink_to(photos)
    pictures = small_model | {"data": side, "images_per_class": 10}
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        patch.setenv("BITEXP_CACHE", str(folder / "cache"))
        results = {
            # The second has two curves, and reuses the first's trials.
            "fiedler": [
                bitexp.fiedler_sweep(**pictures, groups="tench,52", k=k) for k in (8, "8,9")
            ],
            "detect": [bitexp.detect_sweep(**pictures, attacks="fgsm", epsilons=0.3, k=8)],
            "dropout": [
                # Its second trial diverges.
                bitexp.dropout_sweep(**tiny, rates=0, weight_decays="0,1e300", replicates=2),
                bitexp.dropout_sweep(**tiny, replicates=100),
            ],
        }
    return uri, {kind: [result.run_id for result in each] for kind, each in results.items()}


@pytest.fixture
def run_ids(sweeps, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sweeps[0])
    return sweeps[1]


def test_1300_networks_are_logged_and_read_back(run_ids):
    bitexp.redraw_report(run_ids["dropout"][1], "again")
    assert pd.read_csv("again/networks.csv")["run_id"].nunique() == 1300
    logged = artifact(mlflow.MlflowClient(), run_ids["dropout"][1], "networks.csv")
    assert Path("again/networks.csv").read_text() == logged.read_text()


def test_every_run_says_what_it_found_and_links_to_a_report(run_ids):
    client = mlflow.MlflowClient()
    every = [run for level in ("sweep", "trial", "network") for run in runs(client, level)]
    assert {run.info.status for run in every} == {"FINISHED", "FAILED"}
    for run in every:
        finding, links = run.data.tags["mlflow.note.content"].split("\n\n")
        assert finding.endswith(".") and "[Report](" in links
        assert finding.startswith("Failed: ") == (run.info.status == "FAILED")
    assert (
        client.get_run(run_ids["detect"][0]).inputs.dataset_inputs[0].dataset.name == "digits/val"
    )


@pytest.fixture(scope="module")
def browser(sweeps):
    """A page of 1280 px, and the link that `bitexp ui` prints."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    launch, store = (
        command("bitexp", "ui", "--port", free_port()),
        {"MLFLOW_TRACKING_URI": sweeps[0]},
    )
    with (
        running(launch, stdout=subprocess.PIPE, env=os.environ | store) as server,
        sync_playwright() as playwright,
    ):
        chromium = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        page = chromium.new_context(viewport={"width": 1280, "height": 800}).new_page()
        expect.set_options(timeout=30_000)
        yield page, server.stdout.readline().strip()


def screenshot(page, name):
    page.screenshot(path=Path(os.environ.get("BITEXP_SCREENSHOTS", "."), f"{name}.png"))


def visit(browser, run_id, place=""):
    page, link = browser
    page.goto(f"{link.partition('?')[0]}/{run_id}{place}?workflowType=machine_learning")
    return page


def test_reports_open_with_their_findings_and_hide_no_column(run_ids, browser):
    for kind, ids in run_ids.items():
        page = visit(browser, ids[-1], "/artifacts/report.html")
        report = page.frame_locator("iframe")
        expect(report.locator("h1")).to_contain_text(f"{kind} {ids[-1][:4]}")
        finding = mlflow.get_run(ids[-1]).data.tags["bitexp.finding"]
        expect(report.locator("h1 + ul li").first).to_have_text(finding)
        expect(report.locator("ul + h2 + p + img")).to_be_attached()
        expect(report.locator("img").last).to_have_js_property("complete", True)
        assert report.locator("img").evaluate_all("all => all.every(img => img.naturalWidth > 0)")
        hidden = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText)"
        assert report.locator("html, .table").evaluate_all(hidden) == []
        assert [
            name
            for name in report.locator("th").all_inner_texts()
            if "_" in name.replace("H_c", "")
        ] == []
        screenshot(page, kind)


def test_the_list_gives_each_sweeps_finding_and_compare_keeps_both_curves(run_ids, browser):
    page, link = browser
    page.goto(link)
    expect(page.get_by_text("5 matching runs")).to_be_visible()
    for kind, ids in run_ids.items():
        for run_id in ids:
            expect(page.get_by_role("link", name=f"{kind} {run_id[:4]}")).to_be_in_viewport()
            finding = mlflow.get_run(run_id).data.tags["bitexp.finding"]
            expect(page.get_by_text(finding).first).to_be_in_viewport()
    for run_id in run_ids["fiedler"]:
        row = page.get_by_role("row").filter(has_text=f"fiedler {run_id[:4]}")
        row.get_by_role("checkbox", name="row selection").check()
    screenshot(page, "sweeps")
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
    page.get_by_role("link", name="accuracy_by_layer", exact=True).click()
    expect(page.locator(".scatterlayer .js-line").nth(1)).to_be_attached()
    for run_id in run_ids["fiedler"]:
        expect(page.get_by_text(f"fiedler {run_id[:4]}").last).to_be_attached()
    screenshot(page, "compare")


def test_descriptions_lead_to_the_best_trial_and_its_networks(run_ids, browser):
    def follow(page, name):
        page.goto(page.get_by_role("link", name=name, exact=True).evaluate("link => link.href"))

    sweep = mlflow.get_run(run_ids["dropout"][0])
    page = visit(browser, sweep.info.run_id)
    expect(page.get_by_role("link", name="Best trial")).to_be_visible()
    follow(page, "Best trial")
    expect(page.get_by_role("heading", name="rate=0 width=2", exact=True)).to_be_visible()
    assert sweep.data.tags["bitexp.best_trial"] in page.url
    follow(page, "Networks")
    expect(page.get_by_text("100 matching runs")).to_be_visible()
    screenshot(page, "networks")
