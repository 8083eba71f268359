"""Helpers for dataset tests: a loader, and a mock Hub in a local directory."""

from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from vlm_culture.datasets.loading import LoadOptions, iter_candidates
from vlm_culture.datasets.settings import Dataset
from vlm_culture.resources import DATA_DIRECTORY
from vlm_culture.store import Manifest, Store


def create_manifest(store="store", title="study", recorded=DATA_DIRECTORY / "recorded"):
    return Manifest(Store(Path(store) if store else None, [Path(recorded)]), title)


def has_all_results(store):
    return True


def has_no_results(store):
    return False


def has_results_in_writable_layer(store):
    """Simulate a model that was measured locally and is not in the recorded layer."""
    return bool(store.read_only_directories)


def load_dataset(
    required_columns=(),
    *,
    manifest=None,
    has_results=has_all_results,
    data_dir=None,
    sample=None,
    seed=0,
    measure=True,
    can_download=True,
    **settings,
):
    """Return the first candidate whose required store, if any, satisfies ``has_results``."""
    options = LoadOptions(Path(data_dir).absolute() if data_dir else None, sample, seed, measure, can_download)
    dataset = Dataset.model_validate({"folder": Path.cwd()} | settings)
    manifest = manifest or create_manifest()
    return next(
        candidate.accept(manifest)
        for candidate in iter_candidates(dataset, options, manifest, list(required_columns))
        if candidate.required_store is None or has_results(candidate.required_store)
    )


def list_cached_images():
    """Return the hashes of the images that were extracted from Parquet or downloaded."""
    return {path.name for path in Path("assets").rglob("*") if path.is_file() and not path.suffix}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A directory that serves hf:// URLs. The file `NAME/refs/BRANCH` has the commit of the directory `NAME@COMMIT`."""
    hub_root = tmp_path / "hub" / "datasets"

    class MockHubFileSystem(DirFileSystem):
        protocol, cachable = "hf", False

        def __init__(self):
            super().__init__(str(hub_root.parent), LocalFileSystem())

    def get_dataset_info(name, revision=None):
        branch = (revision or "main").removeprefix("refs/")
        return SimpleNamespace(sha=(hub_root / name / "refs" / branch).read_text())

    monkeypatch.setattr("huggingface_hub.dataset_info", get_dataset_info)
    original_class = fsspec.get_filesystem_class("hf")
    fsspec.register_implementation("hf", MockHubFileSystem, clobber=True)
    yield hub_root
    fsspec.register_implementation("hf", original_class, clobber=True)


def create_commit(hub_root, name, sha="a1b2c3d4e5", branch="main"):
    """Point a branch at a commit, and return the directory for that commit's files."""
    ref_path = hub_root / name / "refs" / branch
    ref_path.parent.mkdir(parents=True, exist_ok=True)
    ref_path.write_text(sha)
    return hub_root / f"{name}@{sha}"
