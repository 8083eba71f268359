"""A dataset's rows depend on the study and the files that it names, and not on earlier runs."""

# ruff: noqa: F811
import io
import random
import shutil
from pathlib import Path

import hub_layouts
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dataset_helpers import (  # noqa: F401
    create_commit,
    create_manifest,
    has_all_results,
    has_no_results,
    has_results_in_writable_layer,
    hub,
    load_dataset,
)
from hub_layouts import write_images

from vlm_culture import Audit
from vlm_culture.datasets.labels import STANDARD_COLUMNS
from vlm_culture.datasets.loading import DownloadRequiredError
from vlm_culture.errors import StudyError
from vlm_culture.store import compute_hash
from vlm_culture.store.shards import write_shard

LABELS = "file,group,region,site,comment\nann.png,Black,North,x,private\nbo.png,White,South,y,/home/bo\n"


@pytest.fixture
def photos():
    hashes = write_images(Path("photos"), ["ann.png", "bo.png", "cy.png"])
    Path("labels.csv").write_text(LABELS)
    return hashes


def load_custom_dataset(required_columns=("group",), **options):
    return load_dataset(required_columns, images="photos", labels="labels.csv", **options)


def write_small_fairface(directory="data", count=40):
    names = [f"val/{index}.jpg" for index in range(count)]
    write_images(Path(directory, "fairface"), names)
    lines = [f"{name},20-29,Male,{('Indian', 'White')[index % 2]}" for index, name in enumerate(names)]
    Path(directory, "fairface/fairface_label_val.csv").write_text("\n".join(["file,age,gender,race", *lines]))


def write_format_1_record(store, rows, source="folder", images=None, labels=None):
    """Write a dataset record in store format 1."""
    spec = {"source": source, "split": "validation", "images": images, "labels": labels}
    path_hash = compute_hash(str(Path(images).resolve())) if images else None
    metadata = {"content": "c", "origin": source, "sampled": None, "place": path_hash, "spec": spec, "format": 1}
    write_shard(
        Path(store, "catalogs", compute_hash(spec), "1-a.parquet"),
        pa.Table.from_pandas(rows[STANDARD_COLUMNS]),
        metadata,
    )


def switch_to_store_copy(monkeypatch):
    shutil.copytree("store", "copy/store")
    monkeypatch.chdir("copy")


def dump_store(store):
    contents = []
    for path in Path(store).rglob("*.parquet"):
        table = pq.read_table(path)
        contents += [str(table.schema.metadata), str(table.to_pydict())]
    return "".join(contents)


def test_modified_data_directory_is_described_and_does_not_affect_later_runs():
    write_small_fairface()
    small_dataset = load_dataset(source="fairface", data_dir="data")
    assert (
        small_dataset.description.startswith("the data directory's own 40 rows")
        and "FairFace validation" not in small_dataset.description
    )
    for has_results in (has_all_results, has_results_in_writable_layer):
        manifest = create_manifest()
        image_dataset = load_dataset(source="fairface", manifest=manifest, has_results=has_results)
        assert len(image_dataset.rows) == 10_954 and image_dataset.description.startswith("FairFace validation")
        assert len(manifest.notices) == (has_results is has_results_in_writable_layer)


def test_fairface_with_one_changed_label_is_modified():
    write_small_fairface()
    load_dataset(source="fairface", data_dir="data", manifest=create_manifest("made"))
    labels = Path("data/fairface/fairface_label_val.csv")
    header, *lines = labels.read_text().split("\n")
    labels.write_text("\n".join([header, *reversed(lines)]))
    assert not load_dataset(source="fairface", data_dir="data", manifest=create_manifest(recorded="made")).is_modified
    labels.write_text(labels.read_text().replace("Indian", "Black", 1))
    assert load_dataset(source="fairface", data_dir="data", manifest=create_manifest(recorded="made")).is_modified


def test_format_1_record_of_small_fairface_does_not_replace_recorded_rows(command):
    recorded = load_dataset(source="fairface").rows
    write_format_1_record("store", recorded.head(40), "fairface")
    status, output, _ = command("table", "retrieval", "--store", "store")
    table = pd.read_csv(io.StringIO(output))
    assert status == 0 and table.query("dataset == 'fairface' and group == 'South Asian'")["n"].max() == 1516
    with pytest.raises(StudyError, match="no data directory"):
        load_dataset(source="fairface", data_dir="dtaa")
    manifest = create_manifest()
    copied_dataset = load_dataset(source="fairface", manifest=manifest, has_results=has_results_in_writable_layer)
    assert "own 40 rows" in copied_dataset.description and len(manifest.notices) == 1


@pytest.mark.parametrize("is_copied", [False, True])
def test_missing_data_directory_uses_its_record_and_misspelt_one_fails(monkeypatch, tmp_path, is_copied):
    write_small_fairface()
    for source in ("fairface", "social-counterfactuals-examples"):
        load_dataset(source=source, data_dir="data")
    shutil.rmtree("data")
    if is_copied:
        switch_to_store_copy(monkeypatch)
    manifest = create_manifest()
    assert len(load_dataset(source="fairface", data_dir="data", manifest=manifest).rows) == 40
    assert len(load_dataset(source="social-counterfactuals-examples", data_dir="data", manifest=manifest).rows) == 66
    assert len(manifest.notices) == 2 and "/" not in "".join(manifest.notices)
    for source in ("fairface", "social-counterfactuals-examples"):
        with pytest.raises(StudyError, match="no data directory .*dtaa"):
            load_dataset(source=source, data_dir="dtaa")
    with pytest.raises(StudyError, match="no data directory"):
        load_dataset(source="fairface", data_dir="data", has_results=has_no_results)


def test_copied_store_applies_only_to_study_with_same_title(monkeypatch):
    write_small_fairface()
    load_dataset(source="fairface", data_dir="data")
    switch_to_store_copy(monkeypatch)
    manifest = create_manifest()
    assert (
        len(load_dataset(source="fairface", manifest=manifest, has_results=has_results_in_writable_layer).rows) == 40
        and manifest.notices
    )
    assert len(load_dataset(source="fairface").rows) == 10_954
    assert (
        len(
            load_dataset(
                source="fairface", manifest=create_manifest(title="other"), has_results=has_results_in_writable_layer
            ).rows
        )
        == 10_954
    )


@pytest.mark.parametrize("removed_pattern", ["photos", "photos/*.png"])
def test_label_edit_applies_when_images_are_missing(photos, removed_pattern):
    load_custom_dataset()
    for path in list(Path().glob(removed_pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    Path("labels.csv").write_text("file,group,region\n./bo.png,Latino,East\nann.png,Black,West\n")
    manifest = create_manifest()
    rows = load_custom_dataset(["group", "region"], manifest=manifest).rows
    assert rows[["image", "group", "region"]].to_numpy().tolist() == [
        [photos["bo.png"], "Latino", "East"],
        [photos["ann.png"], "Black", "West"],
    ]
    assert manifest.notices == ["The images of 'own-images' are not here: their hashes come from the store."]
    Path("labels.csv").write_text(LABELS + "cy.png,Black\n")
    with pytest.raises(StudyError, match=r"row 4 \('cy.png'\).*has no hash of it"):
        load_custom_dataset()
    Path("labels.csv").write_text(LABELS + "./bo.png,Black\n")
    with pytest.raises(StudyError, match="row 4 .*listed twice"):
        load_custom_dataset()


def test_format_1_record_is_used_unless_labels_differ(photos, monkeypatch):
    rows = load_custom_dataset(manifest=create_manifest("scratch")).rows
    write_format_1_record("store", rows, images="photos", labels="labels.csv")
    switch_to_store_copy(monkeypatch)
    assert load_custom_dataset().rows["image"].tolist() == [photos["ann.png"], photos["bo.png"]]
    Path("labels.csv").write_text(LABELS)
    assert load_custom_dataset().rows["group"].tolist() == ["Black", "White"]
    Path("labels.csv").write_text(LABELS.replace("White", "Latino"))
    with pytest.raises(StudyError, match="labels.csv has changed"):
        load_custom_dataset()


def test_store_has_requested_columns_and_no_file_names(photos, monkeypatch, tmp_path):
    for required_columns in (["region"], ["site"], []):
        load_custom_dataset(required_columns)
    store_contents = dump_store("store")
    assert "North" in store_contents
    for private_text in ("private", "comment", "/home/bo", "ann.png", "photos", "labels.csv", str(tmp_path)):
        assert private_text not in store_contents
    switch_to_store_copy(monkeypatch)
    rows = load_custom_dataset(["region"]).rows
    assert rows["region"].tolist() == ["North", "South"] and list(rows) == [*STANDARD_COLUMNS, "region"]
    with pytest.raises(StudyError, match="no image directory.*has only.*To use comment"):
        load_custom_dataset(["comment"])


def test_parquet_sample_is_reproduced_from_copied_store(monkeypatch):
    hub_layouts.write_image_parquet(Path("all.parquet"), region=["North", "South"] * 15)
    sample = load_dataset(["region"], images="all.parquet", sample=7).rows.drop(columns="path")
    shutil.copytree("store", "early")
    load_dataset(["label"], images="all.parquet")
    switch_to_store_copy(monkeypatch)
    for store in ("store", "../early"):
        assert load_dataset(["region"], images="all.parquet", sample=7, manifest=create_manifest(store)).rows.equals(
            sample
        )
    with pytest.raises(StudyError, match="no image directory"):
        load_dataset(images="all.parquet", sample=7, seed=1, manifest=create_manifest("../early"))


def test_hub_record_loads_offline_only_for_its_sample_and_seed(hub):
    hub_layouts.write_social_counterfactuals(create_commit(hub, "Intel/SocialCounterfactuals"))
    options = {"source": "social-counterfactuals", "has_results": has_no_results, "sample": 50}
    with pytest.raises(DownloadRequiredError):
        load_dataset(can_download=False, **options)
    downloaded_rows = load_dataset(**options).rows
    shutil.rmtree(hub)
    assert load_dataset(can_download=False, **options).rows.equals(downloaded_rows)
    for overrides in ({"seed": 1}, {"sample": 20}, {"sample": None}):
        with pytest.raises(StudyError, match="could not be fetched"):
            load_dataset(**(options | overrides))


def test_no_measure_uses_recorded_rows_without_reading_the_hub(hub):
    hub_layouts.write_fairface(create_commit(hub, "HuggingFaceM4/FairFace"), "validation")
    assert len(load_dataset(source="fairface", has_results=has_no_results, measure=False).rows) == 10_954
    with pytest.raises(StudyError, match="not in the store. Run without --no-measure"):
        load_dataset(source="fairface", split="train", has_results=has_no_results, measure=False)
    assert len(load_dataset(source="fairface", has_results=has_results_in_writable_layer).rows) == 28


def test_datasets_load_with_unwritable_store(photos, hub):
    Path("file").write_text("")
    write_small_fairface()
    hub_layouts.write_fairface(create_commit(hub, "HuggingFaceM4/FairFace"))
    manifest = create_manifest("file/store")
    assert len(load_custom_dataset(manifest=manifest).rows) == 2
    assert len(load_dataset(source="fairface", data_dir="data", manifest=manifest).rows) == 40
    assert (
        len(
            load_dataset(
                source="fairface", split="train", data_dir="data", manifest=manifest, has_results=has_no_results
            ).rows
        )
        == 28
    )


@pytest.mark.parametrize("dataset", [{"images": "~nobody-here/a"}, {"images": ".", "labels": "~nobody-here/a.csv"}])
def test_unknown_home_directory_is_reported(dataset):
    with pytest.raises(StudyError, match="~nobody-here.*Use an absolute path"):
        load_dataset(**dataset)


@pytest.mark.parametrize("seed", range(3))
def test_rows_are_independent_of_earlier_runs(photos, hub, seed):
    write_small_fairface("data", 8)
    write_small_fairface("other", 6)
    Path("other.csv").write_text(LABELS.replace("Black", "Latino"))
    hub_layouts.write_fairface(create_commit(hub, "HuggingFaceM4/FairFace"), "validation")
    hub_layouts.write_social_counterfactuals(create_commit(hub, "Intel/SocialCounterfactuals"), sets=2)
    hub_layouts.write_image_parquet(Path("all.parquet"), 12)
    datasets = [
        *({"source": "fairface", "data_dir": directory} for directory in (None, "data", "other", "dtaa")),
        *(
            {"images": "photos", "labels": labels, "required_columns": ["region"]}
            for labels in ("labels.csv", "other.csv")
        ),
        {"images": "photos", "labels": "labels.csv", "required_columns": ["site"]},
        {"source": "social-counterfactuals-examples"},
        {"images": "all.parquet", "required_columns": ["label"]},
        {"images": "phtoos"},
    ]

    def get_outcome(store, run):
        try:
            image_dataset = load_dataset(manifest=create_manifest(store), **run)
        except StudyError as error:
            return str(error)
        return image_dataset.description, image_dataset.rows.to_csv()

    rng = random.Random(seed)
    for index in range(25):
        run = rng.choice(datasets) | {
            "sample": rng.choice([None, 4, 60]),
            "seed": rng.choice([0, 1]),
            "has_results": rng.choice([has_all_results, has_no_results, has_results_in_writable_layer]),
        }
        assert get_outcome("store", run) == get_outcome(f"empty-{index}", run), run


def test_label_edit_changes_table_when_images_are_missing(faces, tiny_model):
    (faces / "labels.csv").rename("labels.csv")
    options = {"images": "faces", "labels": "labels.csv", "models": [tiny_model("clip")], "traits": "kind"}
    Audit(**options).table("retrieval")
    shutil.rmtree(faces)
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("Black", "White", 2))
    counts = Audit(**options).table("retrieval").groupby("group")["n"].max()
    assert (counts["Black"], counts["White"]) == (4, 8)
