import csv
import io
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import WNIDS

import bitexp
from bitexp.cli.program import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names must be Unicode here")
LATIN_1 = os.fsdecode(b"caf\xe9")


def test_names_that_are_not_utf8_survive_a_sweep_and_scoring(
    client, small_model, photos, cnn, monkeypatch
):
    root = Path(f"set {LATIN_1}")
    for wnid, name in zip(WNIDS, [LATIN_1, "猫, small"], strict=False):
        (root / name).mkdir(parents=True)
        for number, file in enumerate(sorted((photos / wnid).iterdir())):
            shutil.copy(file, root / name / f"{LATIN_1}{number:02}.png")
    torch.save(cnn.state_dict(), weights := Path(f"{LATIN_1}, best.pt"))
    table, _, run_id = bitexp.detect_sweep(
        features="selected",
        **small_model,
        data=root,
        weights=weights,
        classes=f'{LATIN_1},"猫, small"',
        attacks="fgsm",
        epsilons="60/255",
        pairs="all",
        k=20,
    )
    assert table["weights"].tolist() == [r"caf\xe9, best.pt"]
    run = client.get_run(run_id)
    assert (run.info.status, run.data.params["data"]) == ("FINISHED", r"set caf\xe9")
    output = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", output)
    assert main(["score", run_id, str(root)]) == 0
    output.seek(0)
    assert [row["image"] for row in csv.DictReader(output)] == [
        rf"set caf\xe9/{name}/caf\xe9{number:02}.png"
        for name in (r"caf\xe9", r"\u732b, small")
        for number in range(40)
    ]
