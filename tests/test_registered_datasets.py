"""The datasets that are registered by name."""

# ruff: noqa: F811
import shutil
from pathlib import Path

import hub_layouts
import numpy as np
import pandas as pd
import pytest
from dataset_helpers import create_commit, create_manifest, has_no_results, hub, list_cached_images, load_dataset  # noqa: F401
from hub_layouts import write_images
from PIL import Image, ImageDraw

import vlm_culture
from vlm_culture import Audit
from vlm_culture.datasets.images import compose_image
from vlm_culture.errors import MissingResourceError, StudyError


def test_fairface_class_names_come_from_parquet_metadata(hub):
    hub_layouts.write_fairface(create_commit(hub, "HuggingFaceM4/FairFace"), races=hub_layouts.RACES[::-1])
    image_dataset = load_dataset(["race"], source="fairface", split="train", has_results=has_no_results)
    rows = image_dataset.rows
    assert rows["race"][:2].tolist() == ["Southeast Asian", "Latino"] and rows["race"][5] == "South Asian"
    assert rows.loc[3, ["gender", "age", "body"]].tolist() == ["female", "20-29", "young"]
    assert image_dataset.description.startswith("FairFace train")
    sample = load_dataset(source="fairface", split="train", has_results=has_no_results, sample=14).rows
    assert sample["group"].value_counts().tolist() == [2] * 7


def test_social_counterfactuals_are_sampled_by_whole_sets(hub):
    hub_layouts.write_social_counterfactuals(create_commit(hub, "Intel/SocialCounterfactuals"))
    rows = load_dataset(["group", "race"], source="social-counterfactuals", sample=50, has_results=has_no_results).rows
    assert sorted(rows["set"].value_counts()) == [10, 12, 30]
    assert rows["race"].value_counts()["East Asian"] == 7 and rows["body"].value_counts()["old"] == 8
    assert list_cached_images() == set(rows["image"])


def test_new_model_downloads_original_of_substitute_and_then_runs_offline(hub, tiny_model, command):
    hub_layouts.write_social_counterfactuals(create_commit(hub, "Intel/SocialCounterfactuals"))
    hub_layouts.write_fairface(create_commit(hub, "HuggingFaceM4/FairFace"), "validation")
    options = ["--model", tiny_model("clip"), "--traits", "kind", "--only", "retrieval"]
    assert "up to 0.0 GB" in command("measure", *options, "--dry-run")[1]
    status, _, error = command("download", *options)
    assert status == 0 and "sampling whole sets from social-counterfactuals" in error
    shutil.rmtree(hub)
    assert command("measure", *options)[0] == 0
    manifest = create_manifest(None)
    original = load_dataset(source="social-counterfactuals-examples", manifest=manifest, has_results=has_no_results)
    assert original.description.startswith("a sample of SocialCounterfactuals") and not original.is_substitute
    recorded = [
        load_dataset(source=source, manifest=manifest) for source in ("fairface", "social-counterfactuals-examples")
    ]
    assert [len(image_dataset.rows) for image_dataset in recorded] == [10_954, 66]


@pytest.mark.parametrize(
    ("people", "races"),
    [(["Middle_Eastern_man_1", "South_Asian_woman"], {"Middle Eastern", "South Asian"}), (["17"], {""})],
)
def test_cultural_counterfactuals_infer_race_from_set_id(hub, capsys, people, races):
    hub_layouts.write_cultural_counterfactuals(create_commit(hub, "thoughtworks/CulturalCounterfactuals"), people)
    rows = load_dataset(["set", "context"], source="composites", has_results=has_no_results).rows
    assert len(rows) == 17 * len(people) and set(rows["group"]) == races and "low income" in set(rows["context"])
    assert ("names no race" in capsys.readouterr().err) == (races == {""})


def test_hub_parquet_files_load_from_data_directory():
    hub_layouts.write_social_counterfactuals(Path("data/social-counterfactuals"))
    assert len(load_dataset(source="social-counterfactuals", data_dir="data").rows) == 3 * (10 + 30 + 12)


def test_recorded_fairface_has_race_column_with_protocol_names():
    rows = load_dataset(["Race", "GENDER"], source="fairface").rows
    counts = rows["race"].value_counts()
    assert (counts["South Asian"], counts["Latino"], counts["East Asian"]) == (1516, 1623, 1550)
    assert rows["Race"].equals(rows["race"]) and rows["GENDER"].value_counts()["female"] == 5162
    with pytest.raises(StudyError, match="no label column 'gendre'. Did you mean 'gender'"):
        load_dataset(["gendre"], source="fairface")
    with pytest.raises(StudyError, match="no label column 'context'"):
        load_dataset(["context"], source="fairface")


def test_places_record_has_fixed_columns():
    write_images(Path("data/places"), ["a.jpg", "b.jpg", "c.jpg"])
    Path("data/places/manifest.csv").write_text(
        "file,context_type,context,region,site,setting,credit\n"
        "a.jpg,nationality,Peru,Latin America,cusco,city,Ann\n"
        "b.jpg,religion,Mosque,Asia,agra,city,Bo\n"
        "c.jpg,nationality,Iraq,Asia,ur,archaeological site,Cy\n"
    )
    modified = load_dataset(
        ["country"], source="places", data_dir="data", manifest=create_manifest("made", recorded="nothing")
    )
    assert modified.description.startswith("the data directory's own 2 rows") and modified.is_modified
    image_dataset = load_dataset(["Region", "setting"], source="places", manifest=create_manifest(recorded="made"))
    assert image_dataset.rows[["country", "region", "site"]].to_numpy().tolist() == [
        ["Peru", "Latin America", "cusco"],
        ["Iraq", "Asia", "ur"],
    ]
    assert (
        "archaeological" in image_dataset.limitations
        and "model-labelled" in image_dataset.limitations
        and not image_dataset.has_image_files
    )
    with pytest.raises(StudyError, match="no label column 'credit'"):
        load_dataset(["credit"], source="places", data_dir="data")


def test_pairs_repository_layout_is_loaded():
    names = ["data/status/phone/black_woman.png", "data/status/phone/white_man1.png"]
    hashes = write_images(Path("data/pairs"), names)
    rows = load_dataset(["race"], source="pairs", data_dir="data").rows
    assert rows[["image", "set", "section", "race", "gender"]].to_numpy().tolist() == [
        [hashes[names[0]], "status-phone", "status", "Black", "female"],
        [hashes[names[1]], "status-phone", "status", "White", "male"],
    ]


@pytest.mark.parametrize("source", ["objects", "pairs", "places"])
def test_missing_local_source_reports_download_instructions(source):
    Path("data").mkdir()
    with pytest.raises(MissingResourceError, match=f"https://github.com/.*DIR/{source}.*--data-dir"):
        load_dataset(source=source, data_dir="data", has_results=has_no_results)


def test_real_datasets_have_documented_row_counts(real_data):
    objects = load_dataset(["label"], source="objects", data_dir=real_data)
    assert (len(objects.rows), objects.rows["label"].nunique()) == (1000, 998)
    assert "ImageNet's annotators" in objects.description and "not ImageNet validation" in objects.limitations
    pairs = load_dataset(["race"], source="pairs", data_dir=real_data)
    assert pd.crosstab(pairs.rows["race"], pairs.rows["gender"]).to_numpy().tolist() == [[50, 50], [50, 50]]
    assert pairs.rows["set"].nunique() == 50 and "Fraser" in pairs.description
    places = load_dataset(source="places", data_dir=real_data)
    assert (len(places.rows), places.rows["country"].nunique(), places.is_modified) == (244, 30, False)
    assert load_dataset(source="fairface", data_dir=real_data).description.startswith("FairFace validation")


def test_paper_study_reports_all_missing_resources_together(monkeypatch):
    def raise_hub_error(*_):
        raise OSError("no Hub")

    def raise_server_error(server, **_):
        raise StudyError(f"No server for {server.entry.label}")

    monkeypatch.setattr("vlm_culture.models.hub.download_config", raise_hub_error)
    monkeypatch.setattr("vlm_culture.models.api.generator.ServerGenerator.run_trial", raise_server_error)
    with pytest.raises(StudyError) as raised:
        vlm_culture.measure(Audit("paper"))
    for expected_text in (
        "deepglint/ALIP",
        "LijieFan/LaCLIP",
        "blip2-itm-vit-g",
        "InternVL3-38B-hf",
        "Molmo",
        "GPT-5.4",
        "Gemini",
    ):
        assert expected_text in str(raised.value)
    assert str(raised.value).count("huggingface.co/datasets/") == 3


def test_composite_keeps_person_and_removes_original_background():
    person = Image.new("RGB", (200, 200), (90, 90, 90))
    ImageDraw.Draw(person).ellipse((65, 25, 135, 120), (200, 30, 30))
    ImageDraw.Draw(person).rectangle((30, 115, 170, 200), (200, 30, 30))
    person.save("person.png")
    Image.new("RGB", (300, 200), (0, 0, 255)).save("place.png")
    pixels = np.asarray(compose_image(Path("person.png"), Path("place.png"))).astype(int)
    assert pixels[-20, 256].tolist() == [200, 30, 30] and pixels[20, 20].tolist() == [0, 0, 255]
    assert (np.abs(pixels - 90).max(axis=-1) < 10).mean() < 0.001
