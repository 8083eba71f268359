"""No path, URL or request field of a study appears in its book or its packed store."""

import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
from conftest import create_face_dataset, create_set_dataset, write_study

import vlm_culture
from vlm_culture import Audit


def find_secrets(directory, secrets):
    """Return (path, secret) for each match. Parquet files are compressed, so their decoded rows are searched too."""
    matches = []
    for path in (path for path in Path(directory).rglob("*") if path.is_file()):
        content = path.read_bytes() + bytes(path.relative_to(directory))
        if path.suffix == ".parquet":
            content += str(
                pq.read_table(path)
                .drop_columns(["vector"] if "vector" in pq.read_schema(path).names else [])
                .to_pylist()
            ).encode()
        matches += [(str(path), secret) for secret in secrets if secret.encode() in content]
    return matches


def test_book_and_packed_store_contain_no_secrets(tiny_model, stub, tmp_path):
    architecture = shutil.copytree(tiny_model("open_clip"), tmp_path / "s3cret-models" / "built-like")
    Path("s3cret-runs").mkdir()
    shutil.copy(architecture / "open_clip_model.safetensors", "s3cret-runs/best.safetensors")
    labels = create_face_dataset(Path("s3cret-faces")) / "labels.csv"
    pd.read_csv(labels).assign(origin="/s3cret-origin/a.png").to_csv(labels, index=False)
    faces = {"images": str(tmp_path / "s3cret-faces"), "labels": str(labels)}
    server = {"source": stub.address, "request": {"s3cretField": {"user": "s3cret-user"}}}
    study = write_study(
        models=[
            {"source": "s3cret-runs/best.safetensors", "architecture": str(architecture)},
            server | {"served_as": "/s3cret-weights/tuned"},
        ],
        retrieval={"datasets": [faces], "traits": ["lazy"], "countries": ["Peru", "Iran"], "wordings": []},
        values={
            "dataset": {"images": str(create_set_dataset(Path("s3cret-sets")))},
            "value_types": ["moral"],
            "text_only_samples": 0,
            "judges": [server | {"served_as": r"C:\s3cret-judges\judge"}],
        },
        probes={"own": {"dataset": faces, "wordings": ["{answer}"], "answers": ["Peru", "Iran"], "by": ["gender"]}},
    )
    Path("s3cret-data").mkdir()
    vlm_culture.build(Audit(study, store="s3cret-store", data_dir="s3cret-data"), "out")
    vlm_culture.pack("s3cret-store", "packed")
    secrets = ["s3cret", str(tmp_path), f"127.0.0.1:{stub.server_port}"]
    matches = find_secrets("out", secrets)
    # The settings and the build cache are not published. The cache contains only the build's own directory.
    cache_matches = {match for match in matches if match[0].startswith("out/.vlm-culture-parts/")}
    assert {path for path, _ in set(matches) - cache_matches} == {"out/study.json"}
    assert {secret for _, secret in cache_matches} <= {str(tmp_path)}
    assert not find_secrets("packed", secrets) and "tuned" in Path("out/tables/sensitivity.csv").read_text()
