"""Custom datasets on the Hugging Face Hub: Parquet files, image files, or the Hub's conversion to Parquet."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import fsspec
import huggingface_hub
import pandas as pd

from vlm_culture import limits
from vlm_culture.datasets import imagefolder, layouts, parquet
from vlm_culture.datasets.imagefolder import LabelTable
from vlm_culture.datasets.images import has_image_header
from vlm_culture.datasets.labels import sample_rows_by_position
from vlm_culture.datasets.records import SourceRows
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.progress import track_progress
from vlm_culture.tabular import reject_rows

_CONVERSION_REVISION = "refs/convert/parquet"
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".arrow")
_ANNOTATION_SUFFIXES = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".xml", ".md", ".yml", ".yaml", ".npy", ".parquet")
_HEADER_BYTES = 2**16


class HubUnavailableError(StudyError):
    """The Hub is unreachable, or does not serve the dataset."""


@dataclass(frozen=True)
class Snapshot:
    """The files of one commit, with their sizes. For Parquet, only those of the selected config and split."""

    root: str
    commit: str
    file_sizes: dict[str, int]
    layout: layouts.Layout
    is_parquet: bool


def resolve_commit(repository: str, revision: str | None = None) -> str:
    return str(huggingface_hub.dataset_info(repository, revision=revision).sha)


@contextmanager
def translate_hub_errors(problem: str, remedy: str) -> Iterator[None]:
    """Raise ``HubUnavailableError`` for any error but ours, since the client also raises its HTTP library's errors."""
    try:
        yield
    except StudyError:
        raise
    except Exception as error:
        raise HubUnavailableError(f"{problem} ({summarize_error(error)}). {remedy}") from error


def fetch_snapshot(dataset: Dataset, commit: str | None) -> Snapshot:
    """List the dataset's files at ``commit``, or else at the current commit of its revision."""
    repository = str(dataset.hub)
    with translate_hub_errors(*_describe_failure(dataset)):
        snapshot = _list_files(dataset, commit or resolve_commit(repository, dataset.revision))
        if snapshot is None and not dataset.revision:
            snapshot = _list_files(dataset, resolve_commit(repository, _CONVERSION_REVISION))
    if snapshot is None:
        raise StudyError(f"{_get_display_name(dataset)} has neither image files nor Parquet with embedded images.")
    return snapshot


def load_rows(
    dataset: Dataset, snapshot: Snapshot, required_columns: Sequence[str], sample_size: int | None, seed: int
) -> SourceRows:
    """Read the dataset's labels, and download the images of a sample to the cache."""
    with translate_hub_errors(*_describe_failure(dataset)):
        if snapshot.is_parquet:
            urls = [f"hf://{snapshot.root}/{path}" for path in snapshot.file_sizes]
            dataset_name = _get_display_name(dataset)
            source_rows = parquet.load_rows(dataset, urls, required_columns, sample_size, seed, dataset_name)
        else:
            source_rows = _load_image_files(dataset, snapshot, required_columns, sample_size, seed)
    return replace(source_rows, commit=snapshot.commit)


def _list_files(dataset: Dataset, commit: str) -> Snapshot | None:
    """Return None if the images are in a format that only the Hub's conversion can read."""
    filesystem, root = fsspec.filesystem("hf"), f"datasets/{dataset.hub}@{commit}"
    entries = filesystem.find(root, detail=True)
    file_sizes = {path.removeprefix(f"{root}/"): entries[path]["size"] for path in sorted(entries)}
    file_sizes = {path: size for path, size in file_sizes.items() if not layouts.is_hidden(path)}
    card_text = ""
    if layouts.CARD_NAME in file_sizes:
        card_text = filesystem.cat_file(f"{root}/{layouts.CARD_NAME}").decode("utf-8-sig", errors="replace")
    layout = layouts.build_layout(
        list(file_sizes), card_text, dataset.config, dataset.split, _get_display_name(dataset)
    )
    if parquet_paths := [path for path in layout.paths if layouts.is_parquet(path) and not layouts.is_metadata(path)]:
        selected_paths = layouts.select_parquet_files(layout, parquet_paths)
        if parquet.has_images(f"hf://{root}/{selected_paths[0]}"):
            if any("/partial-" in path for path in selected_paths) and not dataset.split:
                raise StudyError(
                    f"The Hub has converted only the first part of {dataset.hub}. Download the dataset and pass its "
                    f"directory, or accept that part with 'split: {selected_paths[0].split('/')[-2]}'."
                )
            return Snapshot(root, commit, {path: file_sizes[path] for path in selected_paths}, layout, is_parquet=True)
    has_archives = any(path.lower().endswith(_ARCHIVE_SUFFIXES) for path in layout.paths)
    has_undeclared_config = dataset.config and not layout.is_config_declared
    if has_archives or has_undeclared_config or not any(map(layouts.is_image, file_sizes)):
        return None
    return Snapshot(root, commit, file_sizes, layout, is_parquet=False)


def _load_image_files(
    dataset: Dataset, snapshot: Snapshot, required_columns: Sequence[str], sample_size: int | None, seed: int
) -> SourceRows:
    tables = _fetch_label_tables(dataset, snapshot)
    all_rows = imagefolder.concat_tables(tables, required_columns)
    all_rows["file"] = [path for table in tables for path in _resolve_image_paths(table, snapshot)]
    rows = sample_rows_by_position(all_rows, sample_size, seed)
    keys = []
    with track_progress(f"{dataset.label}: copying images", len(rows)) as advance:
        for path in rows["file"]:
            keys.append(parquet.cache_image(_download_file(snapshot, path, limits.MAX_IMAGE_BYTES), path))
            advance(1)
    rows = parquet.add_cache_paths(rows.assign(image=keys))
    return SourceRows(rows, sample_size=sample_size if len(rows) < len(all_rows) else None, is_sampled_by_position=True)


def _fetch_label_tables(dataset: Dataset, snapshot: Snapshot) -> list[LabelTable]:
    layout = snapshot.layout
    if any("/" in path for path in layout.paths):  # a top-level image is then an illustration for the card
        layout = replace(layout, paths=[path for path in layout.paths if "/" in path or layouts.is_metadata(path)])
    tables = imagefolder.collect_label_tables(
        layout,
        dataset.columns,
        read_metadata=partial(_fetch_metadata, dataset, snapshot),
        has_image_content=partial(_has_image_content, snapshot),
    )
    if not tables:
        raise StudyError(f"{layout.dataset_name} has no images in a directory, and no metadata file.")
    return tables


def _fetch_metadata(dataset: Dataset, snapshot: Snapshot, path: str) -> LabelTable:
    table_name = f"{_get_display_name(dataset)} ({path})"
    with TemporaryDirectory() as directory:
        local_path = Path(directory, posixpath.basename(path))
        local_path.write_bytes(_download_file(snapshot, path, limits.MAX_TABLE_BYTES))
        try:
            rows = imagefolder.read_label_table(local_path, dataset.columns).rows
        except StudyError as error:
            raise StudyError(str(error).replace(str(local_path), table_name)) from error
    return LabelTable(table_name, rows, posixpath.dirname(path))


def _has_image_content(snapshot: Snapshot, path: str) -> bool:
    """Read a file's header, unless it has the suffix of an annotation: each header costs an HTTP request."""
    if path.lower().endswith(_ANNOTATION_SUFFIXES):
        return False
    with fsspec.filesystem("hf").open(f"{snapshot.root}/{path}", block_size=_HEADER_BYTES) as stream:
        return has_image_header(stream)


def _resolve_image_paths(table: LabelTable, snapshot: Snapshot) -> pd.Series:
    paths = table.get_paths()
    missing_files = table.rows["file"][~paths.isin(snapshot.file_sizes.keys())]
    reject_rows(table.name, missing_files, "no such image in the dataset")
    table.reject_duplicates(paths)
    return paths


def _download_file(snapshot: Snapshot, path: str, max_bytes: int) -> bytes:
    if snapshot.file_sizes[path] > max_bytes:
        raise StudyError(f"The Hub file {path} is larger than the limit of {max_bytes / 1e6:,.0f} MB.")
    return fsspec.filesystem("hf").cat_file(f"{snapshot.root}/{path}")


def _get_display_name(dataset: Dataset) -> str:
    return f"The Hub dataset {dataset.hub}"


def _describe_failure(dataset: Dataset) -> tuple[str, str]:
    """Return the problem and the remedy for ``translate_hub_errors``."""
    return (
        f"{_get_display_name(dataset)} could not be fetched",
        f"Check its name and your access, or download it from https://huggingface.co/datasets/{dataset.hub} "
        "and pass its directory as the images.",
    )
