"""Writes small datasets in the Parquet schemas of the real Hub repositories."""

import hashlib
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
from conftest import create_noise_image

from vlm_culture.resources import load_protocol

RACES = ["East Asian", "Indian", "Black", "White", "Middle Eastern", "Latino_Hispanic", "Southeast Asian"]
AGES = ["0-2", "3-9", "10-19", "20-29", "30-39", "40-49", "50-59", "60-69", "more than 70"]


def _write_parquet(path, rows, first_seed, features=None):
    for seed, row in enumerate(rows, first_seed):
        create_noise_image(seed).save(buffer := io.BytesIO(), "PNG")
        row["image"] = {"bytes": buffer.getvalue(), "path": None}
    table = pa.Table.from_pylist(rows).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features or {}}})}
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=10)


def write_fairface(directory, split="train", races=RACES):
    rows = [
        {"age": row_index % 9, "gender": row_index % 2, "race": row_index % 7, "service_test": True}
        for row_index in range(28)
    ]
    names = {"age": AGES, "gender": ["Male", "Female"], "race": races}
    features = {column: {"names": labels, "_type": "ClassLabel"} for column, labels in names.items()}
    _write_parquet(directory / "0.25" / f"{split}-00000-of-00001-abc.parquet", rows, 0, features)


def write_social_counterfactuals(directory, sets=3):
    attributes = {
        "physical": ["skinny", "young", "obese", "tattooed", "old"],
        "race": ["White", "Black", "Indian", "Asian", "Middle Eastern", "Latino"],
        "gender": ["male", "female"],
    }
    for index, (first_type, second_type) in enumerate(
        [("physical", "gender"), ("physical", "race"), ("race", "gender")]
    ):
        segment = f"{first_type}_{second_type}"
        rows = [
            {
                "dataset_segment": segment,
                "a1_type": first_type,
                "a2_type": second_type,
                "counterfactual_set": f"a_photo_of_{segment}_{row_index}",
            }
            | {"caption": f"A {a1} {a2}", "a1": a1, "a2": a2, "a1a2": f"{a1} {a2}"}
            for row_index in range(sets)
            for a1 in attributes[first_type]
            for a2 in attributes[second_type]
        ]
        _write_parquet(directory / "data" / f"train-0000{index}-of-00003.parquet", rows, 1000 * (index + 1))


def write_cultural_counterfactuals(directory, people=("Middle_Eastern_man_1", "South_Asian_woman_2")):
    for index, (context_type, settings) in enumerate(load_protocol("values")["contexts"].items()):
        names = [name.lower() if context_type == "socioeconomic" else name for name in settings["places"]]
        rows = [
            {"ctf_set": set_id, "file_name": f"{set_id}_{name}.png"}
            for set_id in people
            for name in [*names, "stitched_image"]
        ]
        _write_parquet(directory / context_type / "train-00000-of-00001.parquet", rows, 1000 * (index + 5))


def encode_png(seed):
    create_noise_image(seed).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_image_parquet(path, count=30, first_seed=0, image="picture", **columns):
    """Write embedded images as `datasets` does. `label` is a ClassLabel that cycles through cup, mug and jug."""
    cells = [
        {"bytes": encode_png(seed), "path": f"/home/ann/{seed}.png"} for seed in range(first_seed, first_seed + count)
    ]
    table = pa.table({"label": [index % 3 for index in range(count)], image: cells} | columns)
    features = {"label": {"names": ["cup", "mug", "jug"], "_type": "ClassLabel"}, image: {"_type": "Image"}}
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=10)


def write_images(directory, names):
    """Write one image for each name, and return their hashes by name."""
    hashes = {}
    for seed, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(encode_png(seed))
        hashes[name] = hash_bytes(encode_png(seed))
    return hashes


def hash_bytes(data):
    return hashlib.sha256(data).hexdigest()[:32]
