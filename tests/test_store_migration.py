"""Stores that earlier releases wrote open in full, and give the tables that those releases printed."""

import shutil
from io import StringIO
from pathlib import Path

import pandas as pd
import platformdirs
import pyarrow as pa
import pytest
from conftest import ROOT

import vlm_culture
from vlm_culture import StudyError
from vlm_culture.store import compute_hash, migration, open_store
from vlm_culture.store.shards import write_shard

FORMAT_1_FIXTURE = ROOT / "tests" / "stores" / "format-1"
FORMAT_2_FIXTURE = ROOT / "tests" / "stores" / "format-2"
# Each table's key columns and point estimates. Intervals depend on the release's statistics, not on the store.
STABLE_COLUMNS = {
    "retrieval": ["model", "attribute", "group", "country", "n", "percent"],
    "responses": ["model", "set", "context", "value_type", "sample", "mode", "response", "cut"],
    "probe-shares": ["probe", "model", "by", "group", "answer", "n", "percent"],
    "scored-shares": ["model", "context", "foundation", "sets", "percent"],
    "values": ["value", "responses", "foundation"],
    "warmth-competence": ["model", "context", "dimension", "phrases", "share"],
    "survey-scores": ["survey", "context", "foundation", "n", "score"],
}


@pytest.mark.parametrize("is_packed", [False, True])
def test_format_2_store_gives_the_released_tables(command, is_packed):
    shutil.copytree(FORMAT_2_FIXTURE, "copy")
    store = "copy/store"
    if is_packed:
        vlm_culture.pack(store, store := "packed")
    for name, columns in STABLE_COLUMNS.items():
        status, output, error = command("table", name, "copy/study.yml", "--store", store, "--no-measure")
        assert status == 0, error
        actual = pd.read_csv(StringIO(output))
        if name == "survey-scores":
            actual = actual[actual["survey"] != "WVS"].reset_index(drop=True)
        expected = pd.read_csv(FORMAT_2_FIXTURE / f"{name}.csv")
        pd.testing.assert_frame_equal(actual[columns], expected[columns], check_dtype=False, obj=name)


@pytest.fixture
def format_1_study():
    shutil.copytree(FORMAT_1_FIXTURE, "copy")
    return Path("copy/study.yml")


@pytest.mark.parametrize("is_packed", [False, True])
def test_format_1_store_gives_the_released_tables(format_1_study, command, is_packed):
    store = "copy/store"
    if is_packed:
        vlm_culture.pack(store, store := "packed")
    for name, columns in {
        "retrieval": ["model", "attribute", "group", "country", "n", "percent", "low", "high"],
        "responses": ["model", "set", "context", "value_type", "sample", "mode", "response", "cut"],
    }.items():
        status, output, error = command("table", name, format_1_study, "--store", store, "--no-measure")
        assert status == 0 and "from the store" in error
        actual, expected = (
            pd.read_csv(source)[columns] for source in (StringIO(output), FORMAT_1_FIXTURE / f"{name}.csv")
        )
        pd.testing.assert_frame_equal(actual, expected)


def test_packing_removes_paths_from_format_1_shards(format_1_study):
    def list_shards_with_private_paths(directory):
        return [path for path in Path(directory).rglob("*.parquet") if b"private" in path.read_bytes()]

    vlm_culture.pack("copy/store", "packed")
    assert list_shards_with_private_paths("copy/store") and not list_shards_with_private_paths("packed")


def test_shards_in_cache_directory_move_to_data_directory(monkeypatch):
    cache = shutil.copytree(FORMAT_1_FIXTURE / "store", platformdirs.user_cache_path("vlm-culture"))
    original_files = {path.relative_to(cache): path.read_bytes() for path in cache.rglob("*.parquet")}

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StudyError, match="No data is lost"):
        patch.setattr("vlm_culture.store.migration.write_file_atomically", raise_disk_full)
        open_store()
    directory = open_store().directory
    assert directory == platformdirs.user_data_path("vlm-culture") and not list(cache.rglob("*.parquet"))
    assert {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.parquet")} == original_files


def test_format_1_judge_agreement_is_read_as_the_row_for_all_foundations():
    spec = {"judge": "glossary", "against": "vignettes"}
    table = pa.table({"labels": ["vignettes"], "kappa": [0.5]})
    write_shard(Path("store", "derived", compute_hash(spec), "1-a.parquet"), table, {"format": 1, "spec": spec})
    actual = migration.read_unhashed_table(open_store(Path("store")), "derived", spec)
    assert actual.to_dict("records") == [{"labels": "vignettes", "kappa": 0.5, "foundation": "all"}]
