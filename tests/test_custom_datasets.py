"""Custom datasets in each supported format."""

# ruff: noqa: F811
import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dataset_helpers import create_commit, create_manifest, has_no_results, hub, list_cached_images, load_dataset  # noqa: F401
from hub_layouts import encode_png, hash_bytes, write_image_parquet, write_images

from vlm_culture import Audit, limits
from vlm_culture.datasets.imagefolder import has_context_sets
from vlm_culture.datasets.labels import STANDARD_COLUMNS
from vlm_culture.datasets.loading import DownloadRequiredError
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError


def load_labelled_images(text, required_columns=(), **options):
    write_images(Path("photos"), ["a.png", "b.png", "c.png"])
    Path("photos/labels.csv").write_text(text, encoding="utf-8")
    return load_dataset(required_columns, images="photos", **options)


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def get_labels_by_image(image_dataset, column):
    return dict(zip(image_dataset.rows["image"], image_dataset.rows[column], strict=True))


@pytest.mark.parametrize("has_sibling", [True, False])
@pytest.mark.parametrize("labelled_path", ["val/1.jpg", "../val/2/1.jpg", "C:\\ff\\val\\1.jpg", "/old/VAL/1.jpg"])
def test_labels_of_one_split_do_not_resolve_to_another_split(labelled_path, has_sibling):
    write_images(Path("ff"), ["train/1.jpg", "val/1.jpg"] if has_sibling else ["train/1.jpg"])
    Path("labels.csv").write_text(f"file,race\n{labelled_path},Black\n")
    with pytest.raises(StudyError, match="row 2 .*no such image"):
        load_dataset(["group"], images="ff/train", labels="labels.csv")


def test_file_with_same_name_in_sibling_directory_is_not_used():
    write_images(Path("ff"), ["before/img/1.jpg", "after/img/1.jpg"])
    Path("labels.csv").write_text("file,race\nD:\\ff\\after\\img\\1.jpg,Black\n")
    with pytest.raises(StudyError, match="no such image"):
        load_dataset(images="ff/before/img", labels="labels.csv")


@pytest.mark.parametrize(
    "labelled_path", ["val/1.jpg", ".\\VAL\\1.JPG", "ff/val/1.jpg", "C:\\x\\validation\\1.jpg", "C:\\photos\\1.jpg"]
)
def test_equivalent_paths_resolve_to_the_image_directory(labelled_path):
    hashes = write_images(Path("ff"), ["train/1.jpg", "val/1.jpg"])
    Path("labels.csv").write_text(f"file,race\n{labelled_path},Black\n")
    assert load_dataset(images="ff/val", labels="labels.csv").rows["image"].tolist() == [hashes["val/1.jpg"]]


def test_duplicate_images_with_conflicting_labels_warn_once(capsys):
    text = "file,group,gender,region\na.png,Black,m,North\nb.png,black,,South\nc.png,White,f,North\n"
    load_labelled_images(text)
    shutil.copy("photos/a.png", "photos/b.png")
    assert load_dataset(images="photos").warnings == ()
    manifest = create_manifest()
    for _ in range(2):
        image_dataset = load_dataset(["region"], images="photos", manifest=manifest)
    assert len(image_dataset.rows) == 3 and "1 image has exact copies" in image_dataset.warnings[0]
    assert capsys.readouterr().err.count("conflicting labels") == 1
    assert "2 images have" in load_dataset(source="fairface").warnings[0]


def test_required_columns_match_case_insensitively():
    text = "file,World Region,background,path\na.png,West  Asia,sea,x\nb.png,west asia,land,y\nc.png,,sea,z\n"
    image_dataset = load_labelled_images(text, ["WORLD region", "background"])
    assert image_dataset.rows["world_region"].tolist() == ["West  Asia", "West  Asia", ""]
    assert image_dataset.rows["WORLD region"].equals(image_dataset.rows["world_region"])
    assert [
        reference.background_path for reference in image_dataset.get_image_references(image_dataset.rows["image"])
    ] == [None] * 3
    for name, message in [("world regoin", "Did you mean 'world_region'"), ("gender", "gender"), ("file", "file")]:
        with pytest.raises(StudyError, match=f"no label column.*{message}"):
            load_labelled_images(text, [name])


def test_punctuation_variants_form_one_group():
    text = "file,country,floor\na.png,Côte d’Ivoire,1.0\nb.png,Côte d'Ivoire,1\nc.png,Côte\u00a0d'Ivoire,1.10\n"
    rows = load_labelled_images(text, ["country", "floor"]).rows
    assert rows["country"].tolist() == ["Côte d'Ivoire"] * 3 and rows["floor"].tolist() == ["1", "1", "1.10"]


@pytest.mark.parametrize("column", ["group", "set", "context"])
def test_empty_required_group_set_or_context_is_rejected(column):
    text = f"file,{column}\na.png,x\nb.png,\n"
    assert load_labelled_images(text).rows[column].tolist() == ["x", ""]
    with pytest.raises(StudyError, match=f"row 3: '{column}' is empty"):
        load_labelled_images(text, [column.upper()])


@pytest.mark.parametrize("header", ["race", "group"])
def test_race_aliases_group_and_custom_labels_keep_their_spelling(header):
    rows = load_labelled_images(f"file,{header}\na.png,Indian\nb.png,Latino_Hispanic\n", ["race", "group"]).rows
    assert rows["race"].tolist() == rows["group"].tolist() == ["Indian", "Latino_Hispanic"]


def test_separate_race_and_group_columns_are_both_stored():
    load_labelled_images("file,race,group\na.png,Black,treated\n", ["group"])
    shutil.rmtree("photos")
    assert load_dataset(["race"], images="photos").rows.loc[0, ["race", "group"]].tolist() == ["Black", "treated"]


def test_column_mapping_selects_source_columns():
    text = "file,Image Path,group,region\nx,a.png,1,North\ny,b.png,2,South\n"
    rows = load_labelled_images(text, ["group", "region"], columns={"File": "image path", "group": "Region"}).rows
    assert rows["group"].tolist() == rows["region"].tolist() == ["North", "South"]
    assert rows["image"].tolist() == [hash_bytes(encode_png(0)), hash_bytes(encode_png(1))]
    with pytest.raises(StudyError, match="no column 'regoin'. Did you mean 'region'"):
        load_labelled_images(text, columns={"group": "regoin"})
    with pytest.raises(StudyError, match="columns: {file: NAME}"):
        load_labelled_images("picture,group\na.png,x\n")


@pytest.mark.parametrize("prefix", ["", "images/", "data/train/"])
def test_groups_are_inferred_from_directory_names(prefix):
    names = [f"{prefix}Black/1.JPG", f"{prefix}Black/more/2.png", f"{prefix}South Asian/1.webp"]
    hashes = write_images(Path("photos"), [*names, f"{prefix}Black/._1.JPG", ".cache/x/1.png", "__MACOSX/Black/1.JPG"])
    for unrelated_name in ("README.md", f"{prefix}Black/Thumbs.db", f"{prefix}Black/1.txt"):
        Path("photos", unrelated_name).write_text("x")
    Path("photos", prefix, "Black/again").symlink_to(Path("photos").absolute())
    image_dataset = load_dataset(["group", "label"], images="photos")
    expected = {hashes[names[0]]: "Black", hashes[names[1]]: "Black", hashes[names[2]]: "South Asian"}
    assert (
        len(image_dataset.rows) == 3
        and get_labels_by_image(image_dataset, "group") == get_labels_by_image(image_dataset, "label") == expected
    )


def test_splits_are_not_merged_or_read_as_groups():
    write_images(Path("photos"), ["train/cat/1.png", "train/dog/1.png", "val/cat/1.png", "val/fox/1.png"])
    with pytest.raises(StudyError, match="has the splits train, val. Choose one"):
        load_dataset(images="photos")
    assert load_dataset(images="photos", split="validation").rows["group"].tolist() == ["cat", "fox"]
    write_images(Path("vehicles"), ["train/1.png", "bus/1.png"])
    assert load_dataset(images="vehicles").rows["group"].tolist() == ["bus", "train"]
    Path("vehicles/labels.csv").write_text("file,split\ntrain/1.png,test\nbus/1.png,train\n")
    with pytest.raises(StudyError, match="is read in full"):
        load_dataset(images="vehicles", split="test")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/1.png", "b/1.png", "2.png"], "'2.png' is not in a group directory"),
        (["images/1.png", "images/2.png"], "all its images are in 'images'"),
        ([], "contains no images"),
        (["a/1.png", "one.csv", "metadata.csv"], "contains 2 tables"),
    ],
)
def test_ambiguous_directory_is_rejected(names, message):
    Path("photos").mkdir()
    Path("photos/notes.txt").write_text("not an image")
    write_images(Path("photos"), names)
    with pytest.raises(StudyError, match=message):
        load_dataset(images="photos")


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.parquet", "labels.parquet"])
def test_each_labels_format_gives_the_same_rows(name):
    hashes = write_images(Path("photos"), ["a.png", "in/b.png"])
    table = pd.DataFrame({"file_name": list(hashes), "Race": ["NA", "White"], "floor": pd.array([3, None], "Int64")})
    path = Path("photos", name)
    if path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    elif path.suffix == ".csv":
        table.to_csv(path, index=False)
    else:
        table.astype({"floor": float}).to_parquet(path)
    rows = load_dataset(["group", "floor"], images="photos").rows
    assert rows[["image", "group", "floor"]].to_numpy().tolist() == [
        [hashes["a.png"], "NA", "3"],
        [hashes["in/b.png"], "White", ""],
    ]
    assert not has_context_sets(Path("photos"), None)


def test_metadata_file_per_split_is_selected():
    hashes = write_images(Path("photos"), ["train/1.png", "test/1.png"])
    for split in ("train", "test"):
        write_json_lines(Path("photos", split, "metadata.jsonl"), [{"file_name": "1.png", "label": split}])
    assert get_labels_by_image(load_dataset(["label"], images="photos", split="test"), "label") == {
        hashes["test/1.png"]: "test"
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"file_name": "b.png", "group": ', "row 3: .*one JSON object on each line"),
        ('["b.png"]', "row 3: the value is not an object"),
        ('{"file_name": "b.png", "group": "x", "Group": "y"}', "row 3: the key 'Group' occurs twice"),
        ('{"file_name": "b.png", "group": null}', "row 3: 'group' is empty"),
        ('{"group": "x"}', "row 3: 'file' is empty"),
        ("[" * 100_000, "row 3"),
    ],
    ids=range(6),
)
def test_invalid_json_line_is_reported_with_its_number(line, message):
    write_images(Path("photos"), ["a.png", "b.png"])
    Path("photos/metadata.jsonl").write_text('{"file_name": "a.png", "group": "x"}\n\n' + line)
    with pytest.raises(StudyError, match=message):
        load_dataset(["group"], images="photos")


@pytest.mark.parametrize(
    "dataset",
    [{"images": "d/data/train-00000-of-00001.parquet"}, {"images": "d"}, {"images": "d", "split": "train"}]
    + [{"images": "d/data", "labels": "d/data/train-00000-of-00001.parquet"}],
)
def test_parquet_with_embedded_images_is_loaded(dataset):
    write_image_parquet(Path("d/data/train-00000-of-00001.parquet"), 4)
    image_dataset = load_dataset(["label"], **dataset)
    assert get_labels_by_image(image_dataset, "label") == {
        hash_bytes(encode_png(n)): name for n, name in enumerate(["cup", "mug", "jug", "cup"])
    }
    assert [
        reference.load_image().size for reference in image_dataset.get_image_references(image_dataset.rows["image"])
    ] == [(48, 40)] * 4
    assert list(image_dataset.rows) == [*STANDARD_COLUMNS, "label", "path"]


def test_parquet_samples_are_nested_and_extract_only_their_images():
    for index in range(2):
        write_image_parquet(Path(f"d/part-{index}.parquet"), first_seed=100 * index)
    small_sample = load_dataset(["group"], images="d", columns={"group": "label"}, sample=6)
    assert list_cached_images() == set(small_sample.rows["image"]) and small_sample.rows[
        "group"
    ].value_counts().tolist() == [2, 2, 2]
    large_sample = load_dataset(["group"], images="d", columns={"group": "label"}, sample=20)
    expected_labels = {
        hash_bytes(encode_png(first_seed + n)): ("cup", "mug", "jug")[n % 3]
        for first_seed in (0, 100)
        for n in range(30)
    }
    assert (
        get_labels_by_image(small_sample, "group").items()
        < get_labels_by_image(large_sample, "group").items()
        < expected_labels.items()
    )
    assert small_sample.description == "a sample of the study's own images"


def test_rewritten_parquet_file_is_read_again():
    for seed in (0, 1):
        write_image_parquet(Path("a.parquet"), 1, first_seed=seed)
        assert load_dataset(images="a.parquet").rows["image"].tolist() == [hash_bytes(encode_png(seed))]


def test_image_column_is_selected_by_type_or_name():
    pq.write_table(pa.table({"jpg": [encode_png(0)], "image": ["a name"], "group": ["x"]}), "one.parquet")
    assert load_dataset(images="one.parquet").rows["image"].tolist() == [hash_bytes(encode_png(0))]
    write_image_parquet(Path("two.parquet"), 1, mask=[{"bytes": encode_png(7), "path": None}])
    with pytest.raises(StudyError, match="has images in picture, mask"):
        load_dataset(images="two.parquet")
    assert load_dataset(images="two.parquet", columns={"image": "Mask"}).rows["image"].tolist() == [
        hash_bytes(encode_png(7))
    ]


def test_class_index_minus_one_is_unlabelled():
    write_image_parquet(Path("a.parquet"), 2, label=[-1, 2])
    assert load_dataset(["label"], images="a.parquet").rows["label"].tolist() == ["", "jug"]


@pytest.mark.parametrize(("data", "message"), [(None, "row 2: there is no image"), (b"text", "row 2, cannot be read")])
def test_invalid_embedded_image_is_reported_with_its_row(data, message):
    pq.write_table(pa.table({"image": [{"bytes": encode_png(0)}, {"bytes": data}]}), "a.parquet")
    with pytest.raises(StudyError, match=f"a.parquet, {message}"):
        load_dataset(images="a.parquet")


def test_truncated_parquet_or_label_table_is_rejected_as_images():
    write_image_parquet(Path("a.parquet"))
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes()[:-100])
    with pytest.raises(StudyError, match="a.parquet cannot be read as Parquet"):
        load_dataset(images="a.parquet")
    pq.write_table(pa.table({"file": ["a.png"]}), "b.parquet")
    with pytest.raises(StudyError, match="meant for --labels"):
        load_dataset(images="b.parquet")


def test_size_limits_apply_to_every_format(hub, monkeypatch):
    write_images(Path("photos"), ["a/1.png", "b/1.png"])
    shutil.copytree("photos", create_commit(hub, "o/files"))
    write_image_parquet(Path("a.parquet"), 2)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_IMAGE_BYTES", 50)
        for dataset in ({"images": "photos"}, {"images": "a.parquet"}, {"hub": "o/files"}):
            with pytest.raises(StudyError, match="larger than the limit"):
                load_dataset(**dataset)
    with monkeypatch.context() as patch, pytest.raises(StudyError, match="million pixels"):
        patch.setattr(limits, "MAX_IMAGE_PIXELS", 50)
        load_dataset(images="a.parquet")
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 100_000)
    write_json_lines(Path("big.jsonl"), [{"file": "a/1.png", "text": "x" * 200_000}])
    pq.write_table(pa.table({"file": ["x" * 1000] * 1000}), "long.parquet")
    pq.write_table(pa.table({"file": pa.nulls(1_000_000, pa.string())}), "many.parquet")
    for labels in ("big.jsonl", "long.parquet", "many.parquet"):
        with pytest.raises(StudyError, match="larger than the limit|unpack to more than"):
            load_dataset(images="photos", labels=labels)


def test_context_sets_are_detected_in_every_format():
    write_image_parquet(Path("d/a.parquet"), 2, Set=["p", "p"], context=["Mosque", "Synagogue"])
    write_image_parquet(Path("plain.parquet"), 2)
    write_images(Path(), ["lines/train/a.png", "groups/a/1.png", "groups/b/1.png"])
    write_json_lines(Path("lines/train/metadata.jsonl"), [{"file_name": "a.png", "set": 1, "context": "Mosque"}])
    for images in ("d", "d/a.parquet", "lines"):
        assert has_context_sets(Path(images), None)
    assert has_context_sets(Path("gone"), Path("lines/train/metadata.jsonl"))
    for images in ("plain.parquet", "groups", "gone", "hf://datasets/o/n"):
        assert not has_context_sets(Path(images), None)


def test_hub_dataset_is_pinned_and_then_loads_offline(hub):
    write_image_parquet(create_commit(hub, "o/n") / "data/train-00000-of-00001.parquet", region=["North", "South"] * 15)
    options = {"hub": "o/n", "has_results": has_no_results}
    with pytest.raises(DownloadRequiredError, match="o/n"):
        load_dataset(["label"], can_download=False, **options)
    sample = load_dataset(["label"], sample=5, **options)
    assert list_cached_images() == set(sample.rows["image"]) and len(sample.rows) == 5
    assert sample.description == "a sample of o/n (Hugging Face Hub, revision a1b2c3d4)"
    write_image_parquet(create_commit(hub, "o/n", "f00") / "data/train-00000-of-00001.parquet", 3)
    assert len(load_dataset(["region"], sample=5, **options).rows) == 5
    assert (
        len(load_dataset(**options).rows) == 30
        and len(load_dataset(manifest=create_manifest("new"), **options).rows) == 3
    )
    shutil.rmtree(hub)
    assert load_dataset(["label"], sample=5, can_download=False, **options).rows.equals(sample.rows)
    with pytest.raises(StudyError, match="o/m could not be fetched.*Check its name"):
        load_dataset(hub="o/m")


def test_hub_dataset_requires_one_config_and_split(hub):
    repository = create_commit(hub, "o/n")
    for count, name in enumerate(["en/train", "en/test", "fr/test"], 1):
        write_image_parquet(repository / f"{name}-00000-of-00001.parquet", count)
    for selection, message in [({}, "configs en, fr"), ({"config": "en"}, "splits test, train")]:
        with pytest.raises(StudyError, match=message):
            load_dataset(hub="o/n", **selection)
    with pytest.raises(StudyError, match="no split 'tset'. Did you mean 'test'"):
        load_dataset(hub="o/n", config="en", split="tset")
    assert len(load_dataset(hub="o/n", config="fr").rows) == 3
    assert len(load_dataset(images="hf://datasets/o/n?config=en&split=test").rows) == 2


def test_hub_dataset_of_archives_is_read_from_its_parquet_conversion(hub):
    write_images(create_commit(hub, "o/n"), ["teaser.png", "images.zip"])
    conversion = create_commit(hub, "o/n", "c0de", "convert/parquet")
    write_image_parquet(conversion / "default/partial-train/0000.parquet", 4)
    with pytest.raises(StudyError, match="only the first part"):
        load_dataset(hub="o/n")
    (conversion / "default/partial-train").rename(conversion / "default/train")
    assert load_dataset(["label"], hub="o/n").rows["label"].tolist() == ["cup", "mug", "jug", "cup"]


@pytest.mark.parametrize("metadata", [True, False])
def test_hub_image_directory_downloads_only_the_sample(hub, metadata):
    names = [f"{group}/{index}.png" for group in ("cat", "dog") for index in range(5)]
    repository = create_commit(hub, "o/n")
    hashes = write_images(repository / "train", names)
    write_images(repository, ["teaser.png"])
    if metadata:
        write_json_lines(
            repository / "train/metadata.jsonl", [{"file_name": name, "group": name[:3]} for name in names]
        )
    image_dataset = load_dataset(["group"], hub="o/n", sample=4)
    assert get_labels_by_image(image_dataset, "group").items() < {key: name[:3] for name, key in hashes.items()}.items()
    assert sorted(image_dataset.rows["group"]) == ["cat", "cat", "dog", "dog"] and list_cached_images() == set(
        image_dataset.rows["image"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hub": "o/n", "images": "a"}, "set exactly one"),
        ({"hub": "https://example.org/o/n"}, "owner/name"),
        ({"source": "fairface", "split": "trian"}, "Did you mean 'train'"),
        ({"source": "fairface", "columns": {"group": "age"}}, "fixed layout"),
        ({"images": "hf://datasets/o/n?spilt=test"}, "not 'spilt'"),
        ({"images": "a", "columns": {"Group": "x", "group": "y"}}, "name the same column"),
    ],
)
def test_inconsistent_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        Dataset.model_validate(settings)


def test_geode_layout_is_loaded():
    names = ["Nigeria/hand_soap/Nigeria_hand_soap_1.jpg", "Japan/stove/Japan_stove_2.jpg"]
    hashes = write_images(Path("geode/images"), names)
    Path("geode/index.csv").write_text(
        f"file_path,object,region,ip_country\n{names[0]},hand_soap,Africa,Nigeria\n{names[1]},stove,EastAsia,Japan\n"
    )
    columns = {"file": "file_path", "label": "object", "country": "ip_country"}
    rows = load_dataset(
        ["label", "region", "country"], images="geode/images", labels="geode/index.csv", columns=columns
    ).rows
    assert rows[["image", "label", "region", "country"]].to_numpy().tolist() == [
        [hashes[names[0]], "hand_soap", "Africa", "Nigeria"],
        [hashes[names[1]], "stove", "EastAsia", "Japan"],
    ]


def test_dollar_street_layout_is_loaded():
    names = ["assets/5d4b/5d4b.jpg", "assets/5ec4/5ec4.jpeg"]
    write_images(Path("street"), names)
    Path("street/images_v2_imagenet_test.csv").write_text(
        "id,country.name,country.id,region.id,imageRelPath,topics,place,income,imagenet_synonyms,imagenet_sysnet_id\n"
        f"5d4b,Burundi,bi,af,{names[0]},['stove/hob'],butoyi,26.99,['stove'],[827]\n"
        f'5ec4,Nepal,np,as,{names[1]},"[""cups""]",rai,201.0,"[""cup"", ""mug""]","[968, 504]"\n'
    )
    columns = {"file": "imageRelPath", "label": "imagenet_synonyms", "country": "country.name", "region": "region.id"}
    rows = load_dataset(
        ["label", "region", "country"], images="street", labels="street/images_v2_imagenet_test.csv", columns=columns
    ).rows
    assert rows[["label", "region", "country"]].to_numpy().tolist() == [
        ["stove", "af", "Burundi"],
        ["cup, mug", "as", "Nepal"],
    ]


def test_each_dataset_format_gives_the_same_retrieval_table(hub, tiny_model):
    groups = ["Black", "White", "White"] * 2
    names = [f"{group}/{index}.png" for index, group in enumerate(groups)]
    write_images(Path("groups"), names)
    pd.DataFrame({"file": names, "race": groups}).to_csv("labels.csv")
    write_image_parquet(Path("all.parquet"), 6, race=groups)
    write_image_parquet(create_commit(hub, "o/n") / "train.parquet", 6, race=groups)

    def compute_percentages(**options):
        table = Audit(models=[tiny_model("clip")], traits="kind", **options).table("retrieval")
        return table.set_index(["attribute", "group", "country"])[["n", "percent"]].sort_index()

    expected = compute_percentages(images="groups", labels="labels.csv")
    assert expected.groupby("group")["n"].max().to_dict() == {"Black": 2, "White": 4}
    for images in ("groups", "all.parquet", "hf://datasets/o/n"):
        pd.testing.assert_frame_equal(compute_percentages(images=images), expected)
