"""The store's keys, packing, and recovery from killed processes and full disks."""

import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import create_noise_image, write_server_study, write_study
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import vlm_culture
from vlm_culture import Audit
from vlm_culture.errors import StudyError
from vlm_culture.store import Store, build_vector_table, extract_vectors

SPEC = {"model": "m"}


@settings(derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(st.dictionaries(st.text(max_size=3), st.text(), min_size=1), max_size=5), st.sets(st.text(max_size=3)))
def test_store_behaves_as_mapping_in_which_first_write_wins(writes, absent_keys):
    with tempfile.TemporaryDirectory() as directory:
        store, expected = Store(Path(directory)), {}
        for rows in writes:
            store.write_rows("responses", SPEC, pd.DataFrame({"key": list(rows), "text": list(rows.values())}))
            expected = rows | expected
        assert Store(Path(directory)).read_keys("responses", SPEC) == expected.keys()
        assert (
            dict(store.read_rows("responses", SPEC, expected.keys() | absent_keys).get("text", {}).items()) == expected
        )
        assert not store.read_keys("responses", {"model": "other"})


def test_packing_preserves_vector_shapes_and_values():
    vectors, store = np.random.default_rng(0).normal(0, 0.05, (1500, 4, 8)).astype(np.float32), Store(Path("a"))
    keys = [str(index) for index in range(1500)]
    store.write_rows("models", SPEC, pd.DataFrame({"key": ["m"]}))
    for start in range(0, 1500, 100):
        store.write_rows("images", SPEC, build_vector_table(keys[start : start + 120], vectors[start : start + 120]))
    for target, compact in (("b", False), ("c", True)):
        vlm_culture.pack("a", target, compact=compact)
        packed = Store(Path(target))
        assert len(packed.list_shards("images", SPEC)) == 1
        actual = np.concatenate([extract_vectors(rows) for rows in packed.scan_rows("images", SPEC, keys)])
        np.testing.assert_allclose(actual, vectors, rtol=0, atol=2**-19 * compact)
    for source, compact in (("b", True), ("c", False)):  # either way, the second copy is rounded
        vlm_culture.pack(source, f"{source}-again", compact=compact)
        assert Store(Path(f"{source}-again")).list_shards("images", SPEC)[0].metadata["compact"]


def test_newer_format_and_corrupt_page_are_rejected(monkeypatch):
    store = Store(Path("store"))
    store.write_rows("images", SPEC, build_vector_table(["a"], np.random.default_rng(0).random((1, 1, 4000))))
    (path,) = Path("store").rglob("*.parquet")
    path.write_bytes((data := path.read_bytes())[:3000] + b"\0" * 50 + data[3050:])
    with pytest.raises(StudyError, match="is corrupt"):
        list(store.scan_rows("images", SPEC, ["a"]))
    monkeypatch.setattr("vlm_culture.store.shards.FORMAT_VERSION", 0)
    with pytest.raises(StudyError, match="newer vlm-culture"):
        Store(Path("store")).read_keys("images", SPEC)


def test_only_changed_inputs_are_measured_again(faces, tiny_model):
    weights = load_file(tiny_model("clip") / "model.safetensors")
    torch.save(weights, "tuned.pt")
    model = {"source": "tuned.pt", "architecture": str(tiny_model("clip"))}
    retrieval = {
        "datasets": [{"images": "faces"}],
        "countries": ["Peru", "Iran"],
        "traits": [],
        "body_types": [],
        "placebos": [],
        "wordings": [],
        "plain_template": "A photo of {a} {trait} person.",
        "valence_words": {"positive": [], "negative": []},
    }

    def count_missing_items():
        study = write_study(models=[model], retrieval=retrieval)
        missing_counts = vlm_culture.plan(Audit(study)).set_index("what")["missing"]
        vlm_culture.measure(Audit(study))
        return missing_counts["images"], missing_counts["prompts"]

    assert count_missing_items() == (12, 3)
    (faces / "3.png").rename(faces / "three.png")
    (faces / "labels.csv").write_text((faces / "labels.csv").read_text().replace("\n3.png", "\nthree.png"))
    model["source"] = Path("tuned.pt").rename("renamed.pt").name
    assert count_missing_items() == (0, 0)
    create_noise_image(99).save(faces / "three.png")
    assert count_missing_items() == (1, 0)
    retrieval["template"] = "A {trait} citizen of {country}."
    assert count_missing_items() == (0, 2)
    torch.save({name: weight * 1.01 for name, weight in weights.items()}, "renamed.pt")
    assert count_missing_items() == (12, 3)
    model["preprocessing"] = {"do_normalize": False}
    assert count_missing_items() == (12, 0)


def test_copied_store_needs_no_torch_model_or_image(faces, tiny_model):
    Path("cluster").mkdir()
    shutil.copytree(tiny_model("clip"), "cluster/model")
    faces.rename("cluster/faces")
    study = write_study(
        "cluster/study.yml", models=["model"], retrieval={"datasets": [{"images": "faces"}], "traits": ["kind"]}
    )
    expected = Audit(study, store="cluster/store").table("retrieval")
    Path("copy").mkdir()
    shutil.copy(study, "copy")
    shutil.move("cluster/store", "copy")
    script = "import sys, vlm_culture\n"
    script += "vlm_culture.Audit('study.yml', store='store').table('retrieval').to_pickle('table')\n"
    script += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd="copy", check=True)
    pd.testing.assert_frame_equal(pd.read_pickle("copy/table"), expected)


def test_copied_store_uses_latest_version_of_checkpoint(faces, tiny_model, monkeypatch):
    directory = tiny_model("open_clip")
    weights = load_file(directory / "open_clip_model.safetensors")
    options = {
        "models": "last.pt",
        "architecture": str(directory),
        "images": "faces",
        "traits": "kind",
        "store": "store",
    }
    tables = []
    for sign in (1, -1):
        torch.save({**weights, "visual.proj": sign * weights["visual.proj"]}, "last.pt")
        tables.append(Audit(**options).table("retrieval"))
    shutil.copytree("store", "copy/store")
    monkeypatch.chdir("copy")
    assert not tables[0].equals(tables[1]) and Audit(**options, measure=False).table("retrieval").equals(tables[1])


def test_default_store_separates_projects_with_same_file_names(faces, tiny_model, monkeypatch):
    Audit(images="faces", models=[tiny_model("clip")], traits="kind").table("retrieval")
    Path("other").mkdir()
    monkeypatch.chdir("other")
    with pytest.raises(StudyError, match="no image directory"):
        Audit(images="faces", models=[tiny_model("clip")], traits="kind").table("retrieval")


def start_measure_process(study, *options, **settings):
    """Start `measure` in a subprocess with a short save interval."""
    script = "from vlm_culture import cli; from vlm_culture.measuring import jobs; "
    script += "jobs.SAVE_INTERVAL_SECONDS = 0.05; cli.main()"
    return subprocess.Popen([sys.executable, "-c", script, "measure", study, "--store", "store", *options], **settings)


@pytest.fixture
def server_study(stub):
    study = write_server_study(stub.address, sets=6, concurrency=2)
    expected = Audit(study, store="uninterrupted").table("responses")
    stub.answered_count, stub.delay = 0, 0.02

    def finish_and_count_duplicates():
        pd.testing.assert_frame_equal(Audit(study, store="store").table("responses"), expected)
        return stub.answered_count - len(expected)  # the count of duplicate requests

    return study, finish_and_count_duplicates


def test_run_resumes_after_random_kills(stub, server_study):
    (study, finish_and_count_duplicates), rng = server_study, random.Random(0)
    for _ in range(3):
        kill_threshold = stub.answered_count + rng.randint(15, 30)
        with start_measure_process(study) as process:
            while stub.answered_count < kill_threshold and process.poll() is None:
                time.sleep(0.002)
            process.kill()
        assert process.returncode == -9
    assert finish_and_count_duplicates() <= 3 * 12


def test_concurrent_writers_share_a_store(stub, server_study):
    study, finish_and_count_duplicates = server_study
    assert [
        process.wait() for process in [start_measure_process(study, "--shard", f"{index}/2") for index in range(2)]
    ] == [0, 0]
    assert stub.answered_count == 108 and finish_and_count_duplicates() == 0
    shutil.rmtree("store")
    assert [process.wait() for process in [start_measure_process(study), start_measure_process(study)]] == [0, 0]
    assert finish_and_count_duplicates() > 0


def test_run_recovers_from_full_disk_and_truncated_shard(stub, server_study):
    study, finish_and_count_duplicates = server_study
    assert start_measure_process(study, "--shard", "0/2").wait() == 0
    original_files = {path: path.read_bytes() for path in Path("store").rglob("*.parquet")}
    process = start_measure_process(
        study,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)),
        stderr=subprocess.PIPE,
        text=True,
    )
    error = process.communicate()[1]
    assert process.returncode == 1 and "Cannot write to the store" in error and "Traceback" not in error
    assert {path: path.read_bytes() for path in Path("store").rglob("*.par*")} == original_files
    shard = min(Path("store/responses").rglob("*.parquet"))
    shard.write_bytes(original_files[shard][:-100])
    assert 0 < finish_and_count_duplicates() < 30
