"""A store with two sweeps of each kind and 1,300 networks, read back and seen in a browser."""

import os
import shutil
import subprocess
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from support import artifact, command, free_port, running, write_idx_set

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
    pictures = small_model | {"data": photos, "images_per_class": 10}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        patch.setenv("BITEXP_CACHE", str(folder / "cache"))
        results = {
            "fiedler": [bitexp.fiedler_sweep(**pictures, groups="tench,52", k=k) for k in (8, 9)],
            "detect": [
                bitexp.detect_sweep(**pictures, attacks="fgsm", epsilons=0.3, k=k) for k in (8, 9)
            ],
            "dropout": [
                bitexp.dropout_sweep(**tiny, rates="0,0.1", replicates=2),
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


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_sweeps_compare_and_reports_render_in_the_mlflow_ui(run_ids):
    shots = Path(os.environ.get("BITEXP_SCREENSHOTS", "."))
    with (
        running(command("bitexp", "ui", "--port", free_port()), stdout=subprocess.PIPE) as server,
        sync_playwright() as playwright,
    ):
        link = server.stdout.readline().strip()
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page(
            viewport={"width": 1600, "height": 1000}
        )
        expect.set_options(timeout=30_000)
        page.goto(link)
        expect(page.get_by_text("6 matching runs")).to_be_visible()
        for kind, ids in run_ids.items():
            for run_id in ids:
                expect(page.get_by_role("link", name=f"{kind} {run_id[:4]}")).to_be_in_viewport()
        for run_id in run_ids["dropout"]:
            row = page.get_by_role("row").filter(has_text=f"dropout {run_id[:4]}")
            row.get_by_role("checkbox", name="row selection").check()
        page.screenshot(path=shots / "sweeps.png")
        page.get_by_role("button", name="Compare", exact=True).click()
        expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()

        home = link.partition("?")[0]
        for kind, chart in (("dropout", "robustness_by_rate"), ("fiedler", "accuracy_by_layer")):
            page.goto(f"{home}/{run_ids[kind][1]}/model-metrics?workflowType=machine_learning")
            page.get_by_placeholder("Search metric charts").fill(chart)
            expect(page.get_by_role("heading", name=chart, exact=True)).to_be_visible()
            expect(page.locator(".scatterlayer .js-line").first).to_be_attached()
            page.screenshot(path=shots / f"{chart}.png")
        for kind, ids in run_ids.items():
            page.goto(f"{home}/{ids[1]}/artifacts/report.html?workflowType=machine_learning")
            report = page.frame_locator("iframe")
            expect(report.locator("h1")).to_contain_text(f"{kind} {ids[1][:4]}")
            expect(report.locator("img").last).to_have_js_property("complete", True)
            assert report.locator("img").evaluate_all(
                "all => all.every(img => img.naturalWidth > 0)"
            )
            page.screenshot(path=shots / f"{kind}.png")
