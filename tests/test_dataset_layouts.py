"""A dataset's directory layout never drops an image, or changes its group or split."""

# ruff: noqa: F811
from pathlib import Path

import hub_layouts
import pytest
import yaml
from conftest import create_noise_image
from dataset_helpers import create_commit, create_manifest, has_no_results, hub, load_dataset  # noqa: F401
from hub_layouts import write_image_parquet, write_images

from vlm_culture.errors import StudyError


@pytest.fixture(params=["directory", "hub"])
def dataset(request, hub):
    """A dataset's root directory, and a function that loads it: from the disk, or from the Hub."""
    root = create_commit(hub, "o/n")
    root.mkdir()
    source = {"hub": "o/n"} if request.param == "hub" else {"images": str(root)}
    return root, lambda **settings: load_dataset(**source, **settings).rows


def write_card(root, configs, text=""):
    (root / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n{text}")


def declare_splits(**patterns):
    data_files = [{"split": split, "path": pattern} for split, pattern in patterns.items()]
    return [{"config_name": "default", "data_files": data_files}]


def test_metadata_in_only_one_groups_directory_is_rejected(dataset):
    root, load_rows = dataset
    write_images(root, ["Black/1.png", "White/1.png", "White/2.png"])
    (root / "Black/metadata.csv").write_text("file_name,group\n1.png,Black\n")
    with pytest.raises(StudyError, match="Black/metadata.csv, but no metadata file for 2 of its images.*White/1.png"):
        load_rows()
    (root / "White/metadata.csv").write_text("file_name,group\n1.png,White\n2.png,White\n")
    assert load_rows()["group"].tolist() == ["Black", "White", "White"]


def test_metadata_may_list_images_outside_its_directory_and_omit_the_cards_images(dataset):
    root, load_rows = dataset
    write_images(root, ["images/1.png", "assets/teaser.png"])
    (root / "README.md").write_text("![Examples](assets/teaser.png)")
    (root / "labels").mkdir()
    (root / "labels/metadata.csv").write_text("file_name,group\n../images/1.png,Black\n")
    assert load_rows()["group"].tolist() == ["Black"]


def test_images_with_an_unusual_suffix_or_none_are_found(dataset):
    root, load_rows = dataset
    names = ["Black/1.jpg", "Black/2.jpg_large", "Black/3", "White/1.jpg", "White/2.php", "Latino/1"]
    for index, name in enumerate(names):
        (root / name).parent.mkdir(exist_ok=True)
        create_noise_image(index).save(root / name, "JPEG")
    for name in ("Black/1.txt", "Black/Thumbs.db", "White/LICENSE"):
        (root / name).write_text("not an image")
    assert load_rows()["group"].value_counts().to_dict() == {"Black": 3, "White": 2, "Latino": 1}


@pytest.mark.parametrize("template", ["{split}/{group}/1.png", "data/{split}/{group}/1.png", "{group}/{split}/1.png"])
@pytest.mark.parametrize("splits", [("holdout", "train"), ("test_set", "train_set")])
def test_sibling_of_a_split_is_a_split(dataset, template, splits):
    root, load_rows = dataset
    names = [template.format(split=split, group=group) for split in splits for group in ("Black", "White")]
    hashes = write_images(root, names)
    with pytest.raises(StudyError, match=f"has the splits {', '.join(splits)}"):
        load_rows()
    rows = load_rows(split=splits[0])
    assert rows[["image", "group"]].to_numpy().tolist() == [[hashes[names[0]], "Black"], [hashes[names[1]], "White"]]


def test_metadata_and_parquet_beside_train_are_not_merged_into_it():
    write_images(Path("photos"), ["train/1.png", "holdout/1.png"])
    for row_count, split in enumerate(["train", "holdout"], 1):
        Path("photos", split, "metadata.csv").write_text(f"file_name,group\n1.png,{split}\n")
        write_image_parquet(Path(f"packed/{split}.parquet"), row_count)
    assert load_dataset(images="photos", split="train").rows["group"].tolist() == ["train"]
    assert len(load_dataset(images="packed", split="train").rows) == 1
    for images in ("photos", "packed"):
        with pytest.raises(StudyError, match="has the splits holdout, train"):
            load_dataset(images=images)


def test_declared_splits_of_parquet_files(dataset):
    root, load_rows = dataset
    for row_count, name in enumerate(["data/a.parquet", "data/b.parquet", "extra/test.parquet"], 1):
        write_image_parquet(root / name, row_count, first_seed=10 * row_count)
    write_card(root, declare_splits(train="data/a*", test=["data/b.parquet", "extra/*.parquet"]))
    with pytest.raises(StudyError, match="has the splits test, train"):
        load_rows()
    assert (len(load_rows(split="train")), len(load_rows(split="test"))) == (1, 5)


def test_declared_splits_of_group_directories(dataset):
    root, load_rows = dataset
    write_images(root, ["2023/Black/1.png", "2023/White/1.png", "2024/Black/1.png", "2024/Latino/1.png"])
    write_card(root, declare_splits(train="2023/**", test="2024/**"))
    with pytest.raises(StudyError, match="has the splits test, train"):
        load_rows()
    assert load_rows(split="test")["group"].tolist() == ["Black", "Latino"]


def test_declared_splits_select_rows_of_one_metadata_file(dataset):
    root, load_rows = dataset
    write_images(root, ["a/1.png", "b/1.png"])
    (root / "metadata.csv").write_text("file_name,group\na/1.png,Black\nb/1.png,White\n")
    write_card(root, declare_splits(train="a/*.png", test="b/*.png"))
    with pytest.raises(StudyError, match="has the splits test, train"):
        load_rows()
    assert load_rows(split="test")["group"].tolist() == ["White"]


def test_declared_configs(dataset):
    root, load_rows = dataset
    write_images(root, ["a/Black/1.png", "a/White/1.png", "b/cup/1.png", "b/mug/1.png"])
    write_card(root, [{"config_name": "faces", "data_dir": "a"}, {"config_name": "objects", "data_files": "b/**"}])
    with pytest.raises(StudyError, match="has the configs faces, objects"):
        load_rows()
    assert load_rows(config="objects")["group"].tolist() == ["cup", "mug"]


def test_invalid_card_is_reported(dataset):
    root, load_rows = dataset
    write_images(root, ["Black/1.png", "White/1.png"])
    write_card(root, [{"data_files": [{"split": "train"}]}])
    with pytest.raises(StudyError, match="invalid YAML header in README.md"):
        load_rows()


def test_known_hub_dataset_stays_at_the_first_commit(hub):
    name = "Intel/SocialCounterfactuals"

    def push_commit(sha, set_count):
        for directory in (create_commit(hub, name, sha), hub / name):  # a URL with no commit refers to the main branch
            hub_layouts.write_social_counterfactuals(directory, sets=set_count)

    settings = {"source": "social-counterfactuals", "has_results": has_no_results}
    push_commit("a1b2c3d4e5", set_count=1)
    sample = load_dataset(sample=10, **settings)
    push_commit("f00f00f00f", set_count=2)
    assert load_dataset(**settings).rows["set"].nunique() == 3
    assert load_dataset(manifest=create_manifest("new"), **settings).rows["set"].nunique() == 6
    assert sample.description.endswith("Hugging Face Hub revision a1b2c3d4")
