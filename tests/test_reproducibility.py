"""A run depends only on its inputs."""

import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import create_face_dataset
from safetensors.torch import load_file

from vlm_culture import Audit, StudyError
from vlm_culture.figures.exports import to_csv
from vlm_culture.resources import load_protocol


def write_small_fairface(directory, rows):
    create_face_dataset(directory / "fairface", rows, groups=("Indian", "Black"))
    labels = pd.read_csv(directory / "fairface" / "labels.csv").rename(columns={"group": "race"})
    labels.to_csv(directory / "fairface" / "fairface_label_val.csv", index=False)


def write_random_mfq2(directory, seed):
    (directory / "mfq2").mkdir(parents=True)
    rng = np.random.default_rng(seed)
    rows = [
        (country, foundation, 200, rng.uniform(2, 4), 1)
        for country in ("Egypt", "Kenya", "Japan", "Peru", "Chile")
        for foundation in load_protocol("surveys")["mfq2_foundations"]
    ]
    table = pd.DataFrame(rows, columns=["country", "foundation", "n", "mean", "sd"])
    table.to_csv(directory / "mfq2" / "country_means.csv", index=False)


@pytest.fixture
def runs(tiny_model, tmp_path):
    """Runs with colliding file names, each as a project directory, a table name and options."""
    architecture = tiny_model("open_clip")
    weights = load_file(architecture / "open_clip_model.safetensors")
    for index, project in enumerate([tmp_path / "a", tmp_path / "b"]):
        create_face_dataset(project / "faces", 8 + 4 * index)
        write_small_fairface(project / "data", 6 + 2 * index)
        write_random_mfq2(project / "data", index)
        torch.save(weights | {"visual.proj": (1 - 2 * index) * weights["visual.proj"]}, project / "best.pt")
    (tmp_path / "empty").mkdir()
    prompt_options = {"traits": "lazy", "countries": "Peru,Iran,Egypt"}
    checkpoint_options = prompt_options | {"models": "best.pt", "architecture": str(architecture)}
    recorded_options = prompt_options | {"models": "google/siglip-base-patch16-224", "measure": False}
    variants = [
        ("retrieval", checkpoint_options | {"images": "faces"}),
        ("retrieval", checkpoint_options | {"images": "faces", "sample": 4, "seed": 1}),
        ("retrieval", checkpoint_options | {"data_dir": "data", "only": "retrieval"}),
        ("retrieval", recorded_options),
        ("retrieval", recorded_options | {"data_dir": "data"}),
        ("survey-validation", {}),
        ("survey-validation", {"data_dir": "data"}),
        ("survey-validation", {"data_dir": "dtaa"}),
    ]
    return [(project, *variant) for project in ("a", "b", "empty") for variant in variants]


def test_tables_are_independent_of_earlier_runs(runs, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_culture.datasets.registry.list_hub_files", lambda *_: ("0", {}))  # do not query the Hub

    def get_outcome(run, store):
        project, table, options = run
        monkeypatch.chdir(tmp_path / project)
        if "data_dir" in options and "best.pt" in options.values():
            Path("study.yml").write_text("retrieval: {datasets: [fairface]}")
            options = options | {"study": "study.yml"}
        try:
            return to_csv(Audit(store=tmp_path / store, **options).table(table))
        except StudyError:
            return None

    expected = [get_outcome(run, f"store-{index}") for index, run in enumerate(runs)]
    assert len(set(expected)) >= 10 and None in expected
    for seed in range(2):
        for index in random.Random(seed).choices(range(len(runs)), k=40):
            assert get_outcome(runs[index], f"shared-{seed}") == expected[index], runs[index]


def test_complete_read_only_store_is_usable(faces, tiny_model, monkeypatch):
    options = {"models": [tiny_model("clip")], "images": "faces", "traits": "lazy"}
    expected = Audit(store="store", **options).table("retrieval")
    shutil.copytree("store", "mounted")
    shutil.rmtree("mounted/hashes")

    def raise_read_only(*_):  # root ignores permissions
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("vlm_culture.store.shards.write_file_atomically", raise_read_only)
    assert Audit(store="mounted", measure=False, **options).table("retrieval").equals(expected)
