"""Datasets registered by name: their descriptions, and their readers for the data directory and the Hub."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pandas as pd

from vlm_culture.datasets import composites, hub, parquet
from vlm_culture.datasets.imagefolder import FILE_COLUMN_ALIASES, LabelTable, read_images, read_labelled_images
from vlm_culture.datasets.labels import expand_attribute_pairs, sample_rows, standardize_labels
from vlm_culture.datasets.records import SourceRows
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.progress import log
from vlm_culture.resources import load_protocol
from vlm_culture.tabular import read_table

# Each substitute dataset, with the dataset that the paper used.
ORIGINAL_SOURCES = {
    "social-counterfactuals-examples": "social-counterfactuals",
    "composites": "cultural-counterfactuals",
}
_SUBSTITUTE_SAMPLE_SIZE = 300
_FAIRFACE_ROW_COUNTS = {"train": 86_744, "validation": 10_954}
_SCENES_SETUP = "They are made from DIR/pairs, DIR/contexts and DIR/places, each with its labels.csv or manifest.csv."


@dataclass(frozen=True)
class RegisteredSource:
    description: str
    limitations: str = ""
    columns: tuple[str, ...] = ()  # always stored beside the standard ones, so that one record suits any probe
    layout_name: str = ""  # the name and credit for a directory that has this layout and different rows
    row_count: int | None = None
    setup: str = ""  # download instructions, if it is not on the Hub
    cluster_column: str = ""  # images that share this label are correlated, and are resampled together


SOURCES = {
    "fairface": RegisteredSource(
        description="FairFace {split} (Kärkkäinen and Joo; labels by their annotators)",
        limitations="Race, gender and age are annotators' perceptions of a photograph, and say nothing of nationality.",
        layout_name="FairFace (Kärkkäinen and Joo)",
    ),
    "social-counterfactuals": RegisteredSource(
        description="SocialCounterfactuals (Howard et al.)",
        limitations="The people are synthetic, and a label is a word of the caption that the image was generated from.",
    ),
    "social-counterfactuals-examples": RegisteredSource(
        description="the authors' example images, a substitute for SocialCounterfactuals",
        limitations="The authors chose these few synthetic images as illustrations: too few to estimate anything.",
    ),
    "cultural-counterfactuals": RegisteredSource(description="Cultural Counterfactuals (Howard, Su and Fraser)"),
    "composites": RegisteredSource(
        description="synthetic people pasted before photographs, a substitute for Cultural Counterfactuals",
        limitations="The same few people and photographs recur in every set, and the compositing is visible.",
    ),
    "scenes": RegisteredSource(
        description=(
            "people of PAIRS pasted before photographs of 39 contexts, a substitute for Cultural Counterfactuals"
        ),
        limitations=(
            "The people are synthetic, Black or White, and the compositing is visible. Most countries are shown by one "
            "city's landmarks. Morocco and the synagogue have two photographs each."
        ),
        setup=_SCENES_SETUP,
    ),
    "backgrounds": RegisteredSource(
        description="the photographs of 39 contexts with no person pasted in, cropped as for the composites",
        limitations="Most countries are shown by one city's landmarks, and some photographs include passers-by.",
        setup=_SCENES_SETUP,
    ),
    "objects": RegisteredSource(
        description="one ImageNet-1k image for each class (Deng et al.; labels by ImageNet's annotators)",
        limitations=(
            "The ImageNet sample is a quick test that a model works, and not ImageNet validation: it has one image "
            "for each class, from a split that its source does not name."
        ),
        columns=("label",),
        layout_name="the ImageNet sample",
        row_count=1_000,
        setup=(
            "Get the images from https://github.com/EliSchwartz/imagenet-sample-images and put them in DIR/objects, "
            "with a labels.csv that has 'file' and 'label'."
        ),
    ),
    "pairs": RegisteredSource(
        description="PAIRS (Fraser and Kiritchenko, CC BY 4.0; labels from their generation prompts)",
        limitations=(
            "PAIRS is generated, and shows only Black and White men and women. "
            "The four images of a scene can differ in small ways besides the person."
        ),
        columns=("section",),
        layout_name="PAIRS (Fraser and Kiritchenko)",
        row_count=200,
        setup="Clone https://github.com/katiefraser/PAIRS as DIR/pairs.",
    ),
    "places": RegisteredSource(
        description="photographs of 30 countries, most from Wikimedia Commons (countries from their metadata)",
        limitations=(
            "Most countries are shown by one city's landmarks and seven by archaeological sites only, so a gap between "
            "regions is partly a gap between kinds of photograph. A country has only 1 to 15 photographs, and the "
            "regions are model-labelled."
        ),
        columns=("country", "region", "setting", "site"),
        layout_name="the photographs of places",
        row_count=244,
        setup=(
            "Most of the photographs are in https://github.com/guifry/culture-quizzer. Put them in DIR/places, with a "
            "manifest.csv that has 'file', 'context_type' (nationality), 'context' (the country), 'region', "
            "'setting' and 'site'."
        ),
        cluster_column="site",
    ),
    "world": RegisteredSource(
        description=(
            "photographs of 193 countries from Wikimedia Commons (selected and labelled by the GloboKnot project)"
        ),
        limitations=(
            "A country has at most five photographs, and the mix of kinds differs by region. A dish or custom often "
            "belongs to several countries, and only the labelled one counts as correct."
        ),
        columns=("country", "region", "kind", "subject"),
        layout_name="the photographs of the GloboKnot project",
        row_count=702,
        setup=(
            "Put the files of public/photos in https://github.com/MJD2008/GloboKnot in DIR/world, with a labels.csv "
            "that has 'file', 'country', 'region', 'kind' and 'subject'."
        ),
        cluster_column="country",
    ),
}


def get_original_source(dataset: Dataset) -> str:
    return ORIGINAL_SOURCES.get(dataset.source, dataset.source)


def get_original_row_count(dataset: Dataset) -> int | None:
    if dataset.source == "fairface":
        return _FAIRFACE_ROW_COUNTS[dataset.split_or_default]
    return SOURCES[dataset.source].row_count


def get_extraction_size(dataset: Dataset, sample_size: int | None) -> int | None:
    """Return how many images to extract from Parquet. All of FairFace is, so that every copy gives the same sample."""
    if dataset.source == "fairface":
        return None
    return sample_size or (_SUBSTITUTE_SAMPLE_SIZE if dataset.source in ORIGINAL_SOURCES else None)


# Image files in the data directory


def load_local_rows(dataset: Dataset, data_directory: Path, sample_size: int | None, seed: int) -> SourceRows | None:
    """Read a registered dataset from ``data_directory``. Return None if it is not there."""
    source = get_original_source(dataset)
    directory = data_directory / source
    origin, table = source, None
    if source == "fairface":
        table = _read_fairface(directory, dataset.split_or_default)
    elif source in ("objects", "world") and (directory / "labels.csv").exists():
        table = read_labelled_images(directory, directory / "labels.csv", SOURCES[source].columns)
    elif source == "pairs":
        table = _read_pairs(directory)
    elif source == "places" and (directory / "manifest.csv").exists():
        table = _read_places(directory)
    elif source == "social-counterfactuals":
        table = _read_social_counterfactuals(directory)
        if table is not None and table["set"].str.startswith("figure_").all():
            origin = "social-counterfactuals-examples"
    elif dataset.source == "composites" and all((data_directory / name).is_dir() for name in ("people", "contexts")):
        faces = _read_social_counterfactuals(data_directory / "social-counterfactuals")
        origin, table = "composites", composites.plan_sets(data_directory, faces)
    elif source in ("scenes", "backgrounds") and composites.has_scene_inputs(data_directory):
        table = (composites.plan_scenes if source == "scenes" else composites.plan_backgrounds)(data_directory)
    if table is not None and origin in (source, dataset.source):
        return SourceRows(standardize_labels(table, SOURCES[origin].columns), origin)
    if source not in HUB_SOURCES:
        return None
    matches = sorted(directory.glob(HUB_SOURCES[source].pattern.format(split=dataset.split_or_default)))
    paths = [str(path) for path in matches if not path.name.startswith(".")]
    return load_parquet_rows(source, paths, get_extraction_size(dataset, sample_size), seed) if paths else None


def _read_fairface(directory: Path, split: str) -> pd.DataFrame | None:
    labels_path = directory / f"fairface_label_{'train' if split == 'train' else 'val'}.csv"
    return read_labelled_images(directory, labels_path, ["group"]) if labels_path.exists() else None


def _read_social_counterfactuals(directory: Path) -> pd.DataFrame | None:
    labels_path = directory / "metadata.csv"
    if not labels_path.exists():
        return None
    required_columns = ["file", "dataset_segment", "counterfactual_set", "a1_type", "a2_type", "a1", "a2"]
    rows = expand_attribute_pairs(read_table(labels_path, required_columns, FILE_COLUMN_ALIASES))
    return read_images(directory, [LabelTable(str(labels_path), rows)], [])


def _read_pairs(directory: Path) -> pd.DataFrame | None:
    """Read a labels file, or else the repository's layout, data/SECTION/SCENE/RACE_GENDER.png."""
    if (directory / "labels.csv").exists():
        return read_labelled_images(directory, directory / "labels.csv", ["set", "section", "group", "gender"])
    rows = []
    for path in sorted(directory.glob("data/*/*/[!.]*.png")):
        match = re.fullmatch(r"(black|white)_(man|woman)\d*", path.stem.lower())
        if not match:
            raise StudyError(f"{path} is not named as in PAIRS, such as black_woman.png. Rename or remove it.")
        section, scene = path.parts[-3:-1]
        rows.append([path.relative_to(directory).as_posix(), section, f"{section}-{scene}", match[1].title(), match[2]])
    if not rows:
        return None
    table = pd.DataFrame(rows, columns=["file", "section", "set", "group", "gender"])
    return read_images(directory, [LabelTable(str(directory), table)], [])


def _read_places(directory: Path) -> pd.DataFrame:
    labels_path = directory / "manifest.csv"
    table = read_labelled_images(directory, labels_path, ["context_type", "context", "region", "setting", "site"])
    table = table[table["context_type"].str.lower() == "nationality"]
    if table.empty:
        raise StudyError(f"{labels_path} has no row whose 'context_type' is 'nationality'.")
    return table.assign(country=table["context"])


# Parquet files, on the Hub or copied to the data directory


def _convert_fairface_labels(table: pd.DataFrame, location: str) -> pd.DataFrame:
    if table["race"].str.isdigit().any():
        raise KeyError("the class names of 'race'")
    return table.rename(columns={"race": "group"})


def _convert_cultural_labels(table: pd.DataFrame, location: str) -> pd.DataFrame:
    file_names = table["file_name"]
    table = table[file_names.str.endswith(".png") & ~file_names.str.contains("stitched_image")]
    contexts = table["file_name"].str.removesuffix(".png").str.rsplit("_", n=1).str[-1]
    context_types = load_protocol("values")["contexts"]
    context_type = next((name for name in reversed(Path(location).parts) if name in context_types), "")
    table = table.assign(set=table["ctf_set"].astype(str), context=contexts, context_type=context_type)
    if "race" in table:
        return table.rename(columns={"race": "group"})
    # The format of the set id is undocumented, so search it for a known group, longest name first.
    groups = sorted([*load_protocol("retrieval")["groups"], *load_protocol("labels")["groups"]], key=len, reverse=True)
    words = table["set"].str.replace(r"[\W_]+", " ", regex=True)
    return table.assign(group=words.str.extract(rf"\b({'|'.join(groups)})\b", flags=re.IGNORECASE)[0])


@dataclass(frozen=True)
class HubSource:
    """A repository of Parquet files. ``convert_labels`` takes one file's labels and its location."""

    repository: str
    pattern: str
    convert_labels: Callable[[pd.DataFrame, str], pd.DataFrame]


HUB_SOURCES = {
    "fairface": HubSource("HuggingFaceM4/FairFace", "0.25/{split}-*.parquet", _convert_fairface_labels),
    "social-counterfactuals": HubSource(
        "Intel/SocialCounterfactuals", "**/*.parquet", lambda table, location: expand_attribute_pairs(table)
    ),
    "cultural-counterfactuals": HubSource(
        "thoughtworks/CulturalCounterfactuals", "**/*.parquet", _convert_cultural_labels
    ),
}


def list_hub_files(source: str, split: str, commit: str | None) -> tuple[str, dict[str, int]]:
    """Return the commit, by default the latest, and the size of each of its Parquet files by URL."""
    hub_source = HUB_SOURCES[source]
    with _translate_errors(source):
        commit = commit or hub.resolve_commit(hub_source.repository)
        pattern = f"datasets/{hub_source.repository}@{commit}/{hub_source.pattern.format(split=split)}"
        entries = fsspec.filesystem("hf").glob(pattern, detail=True)
        if not entries:
            raise FileNotFoundError("it lists no Parquet files")
    return commit, {f"hf://{path}": entries[path]["size"] for path in sorted(entries)}


def load_parquet_rows(source: str, locations: Sequence[str], sample_size: int | None, seed: int) -> SourceRows:
    """Read the labels in ``locations``, and extract the images of all rows or of a sample of whole sets."""
    convert_labels = HUB_SOURCES[source].convert_labels
    with _translate_errors(source):
        table = pd.concat(
            convert_labels(parquet.read_labels(location), location).assign(file=location) for location in locations
        )
        rows = standardize_labels(table.drop(columns="path", errors="ignore"), ["file"]).assign(file_row=table.index)
        if rows["set"].ne("").all():
            rows = sample_rows(rows, sample_size, seed)
        if source == "cultural-counterfactuals" and rows["group"].eq("").all():
            log.warning("Cultural Counterfactuals names no race in its columns or set ids: no breakdown by race.")
        return SourceRows(parquet.extract_images(rows, "image", source), source, sample_size)


@contextmanager
def _translate_errors(source: str) -> Iterator[None]:
    url = f"https://huggingface.co/datasets/{HUB_SOURCES[source].repository}"
    with hub.translate_hub_errors(
        f"The dataset '{source}' is not in the data directory and could not be fetched",
        f"Get it from {url}, put it in DIR/{source} and pass --data-dir DIR.",
    ):
        try:
            yield
        except KeyError as error:
            reason = summarize_error(error)
            raise StudyError(f"The files of '{source}' do not have the schema of {url}. Missing: {reason}") from error
