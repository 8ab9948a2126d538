"""The cache's files of rows."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import running, wait_until

import bitexp
from bitexp.columns import StoredColumn, open_column
from bitexp.store import Store, make_key

KEY = make_key("features")
WRITER = f"""
import itertools, sys, numpy as np
from bitexp.columns import open_column
from bitexp.store import Store
column = open_column(Store.at(), {KEY!r})
for number in itertools.count(int(sys.argv[1]), 2):
    column.put([str(number)], {{"values": np.full((1, 5000), number)}})
"""


def as_another_process_sees_it(store):
    column = StoredColumn(Path(store.path(KEY)))
    column.refresh()
    return column


def put(column, numbers):
    column.put(list(map(str, numbers)), {"values": np.array(numbers)[:, None] * [1, -1]})


@given(st.lists(st.lists(st.integers(0, 30), min_size=1), min_size=1), st.randoms())
def test_rows_come_back_in_any_order_from_any_writer(tmp_path_factory, batches, random):
    store = Store(tmp_path_factory.mktemp("columns"))
    writers = [as_another_process_sees_it(store) for _ in range(2)]
    for batch in batches:
        put(random.choice(writers), batch)
    column, kept = open_column(store, KEY), [number for batch in batches for number in batch]
    random.shuffle(kept)
    assert column.get(list(map(str, kept)))["values"].tolist() == [[n, -n] for n in kept]
    assert {number for number in range(31) if str(number) in column} == set(kept)


@pytest.mark.parametrize("lost", [1, 20, 100])
def test_a_frame_that_is_cut_short_is_not_done_and_spoils_no_later_one(lost):
    store = Store.at()
    put(open_column(store, KEY), [1, 2])
    put(open_column(store, KEY), [3, 4])
    (file,) = store.entries.rglob("*.features")
    os.truncate(file, file.stat().st_size - lost)
    column = open_column(store, KEY)
    assert [row in column for row in "1234"] == [True, True, False, False]
    put(column, [5, 6, 4])
    for reader in (column, as_another_process_sees_it(store)):
        assert "3" not in reader and reader.get("6142")["values"][:, 0].tolist() == [6, 1, 4, 2]
    store.clear()
    assert "1" not in open_column(store, KEY)


def test_two_writers_that_are_killed_leave_only_whole_rows():
    store = Store.at()
    with running([sys.executable, "-c", WRITER, "0"]), running([sys.executable, "-c", WRITER, "1"]):
        wait_until(lambda: all(row in open_column(store, KEY) for row in ("100", "101")))
    column = open_column(store, KEY)
    kept = [number for number in range(2000) if str(number) in column]
    values = column.get(list(map(str, kept)))["values"]
    assert len(kept) > 100 and (values == np.array(kept)[:, None]).all()
    store.clear()


def test_a_sweep_shows_its_reading_and_leaves_few_files_whose_size_is_true(
    client, small_model, photos, capsys
):
    bitexp.fiedler_sweep(**small_model | {"quiet": False}, data=photos, k=9)
    assert "reading:" in capsys.readouterr().err
    store = Store.at()
    # An entry for each image, and for each of its three layers.
    assert sum(path.is_file() for path in store.entries.rglob("*")) < 320 * 4 / 100
    used = int(subprocess.check_output(["du", "-sk", store.entries]).split()[0])
    assert store.size() == pytest.approx(used * 1024, abs=1024)
