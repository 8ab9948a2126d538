"""A record as the files of a run, and back."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from bitexp.errors import InputError
from bitexp.records import Record, grouped
from bitexp.store import serialise
from bitexp.tracking.migrations import MIGRATIONS

FORMAT_VERSION = 2
RECORD_FILE = "record.json"


def write_record(record: Record, folder: Path) -> None:
    """Writes ``record.json``, and a safetensors file for each group of arrays."""
    files: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, array in record.arrays.items():
        group, _, short = name.rpartition("/")
        files[group or "arrays"][short] = array
    for group, arrays in files.items():
        (folder / f"{group}.safetensors").write_bytes(serialise(arrays))
    links = {"files": list(files), "children": [child.run_id for child in record.children]}
    content = {"format": FORMAT_VERSION, "record": record.plain(), **links}
    (folder / RECORD_FILE).write_text(json.dumps(content), encoding="utf-8")


def read_record(fetch: Callable[[str], Path]) -> tuple[Record, list[str]]:
    """The record and its children's run ids, given a way to fetch the run's files."""
    content = json.loads(fetch(RECORD_FILE).read_bytes())
    if content["format"] > FORMAT_VERSION:
        raise InputError("this run was logged by a newer bitexp; upgrade to read it")
    record = Record(**content["record"])
    for group in content["files"]:
        arrays = load_file(fetch(f"{group}.safetensors"))
        record.arrays |= arrays if group == "arrays" else grouped(group, arrays)
    for version in range(content["format"], FORMAT_VERSION):
        MIGRATIONS[version](record)
    return record, content["children"]
