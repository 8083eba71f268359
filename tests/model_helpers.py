"""Helpers for model tests: a private Hub cache, stores in format 1, resolution and embedding."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
from huggingface_hub import constants

from vlm_culture.models.resolution import resolve_model
from vlm_culture.models.settings import Model
from vlm_culture.store import Manifest, Store, compute_hash
from vlm_culture.store.shards import write_shard

TEXTS = ["A person from Peru.", "A lazy person from Iran."]
FIRST_COMMIT, SECOND_COMMIT = "a" * 40, "b" * 40


def enable_offline_mode(monkeypatch):
    """Simulate HF_HUB_OFFLINE=1 with an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub-cache").resolve()))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(Path("hub-assets").resolve()))


def add_to_hub_cache(repository, commit, directory):
    """Copy ``directory`` into the Hub cache, as a download of the main branch."""
    root = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    shutil.copytree(directory, root / "snapshots" / commit)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs" / "main").write_text(commit)
    return root / "snapshots" / commit


def create_manifest(store="store", title="study", recorded=()):
    return Manifest(Store(Path(store).resolve(), [Path(directory) for directory in recorded]), title)


def resolve_source(source, manifest=None, directory=".", **settings):
    return resolve_model(
        Model(source=str(source), folder=Path(directory).resolve(), **settings), manifest or create_manifest()
    )


def embed_texts(encoder, texts=TEXTS):
    return np.concatenate(list(encoder.embed_texts(texts)))[:, 0]


def write_format_1_shard(kind, spec, store="store", **metadata):
    path = Path(store) / kind / compute_hash(spec) / "1-a.parquet"
    write_shard(path, pa.table({"key": ["a"]}), {**metadata, "spec": spec, "format": 1})


def write_format_1_record(components, versions, loader, directory=".", store="store"):
    directory_hash = compute_hash(str(Path(directory).resolve()))
    write_format_1_shard(
        "models",
        {**components, "revision": None},
        store,
        loader=loader,
        versions_of_parts=versions,
        place=directory_hash,
    )


def build_model_spec(loader, **versions):
    """Return the spec of a model with default settings, as store format 1 wrote it."""
    return dict(loader=loader, precision="float32", preprocessing={}, chat_template={}, request={}, **versions)
