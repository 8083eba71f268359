"""Local datasets: image files that are labelled by a labels file or by their directory names, or Parquet files."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from vlm_culture.datasets import layouts, parquet
from vlm_culture.datasets.images import has_image_header, read_image_bytes
from vlm_culture.datasets.labels import STANDARD_COLUMNS, apply_column_mapping, concat_label_tables, standardize_labels
from vlm_culture.datasets.records import SourceRows
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError
from vlm_culture.settings import expand_user
from vlm_culture.store import compute_hash, migration
from vlm_culture.tabular import (
    SUFFIXES,
    MissingColumnsError,
    normalize_column_name,
    read_table,
    reject_rows,
    require_cells,
    unify_spellings,
)

FILE_COLUMN_ALIASES = {"file_name": "file", "filename": "file"}


class ImagesMissingError(StudyError):
    """The image directory does not exist, or contains no images."""


@dataclass(frozen=True)
class LabelTable:
    """Raw labels, indexed by row number. The ``file`` column is relative to ``base_directory`` in the dataset."""

    name: str  # for error messages
    rows: pd.DataFrame
    base_directory: str = ""

    def get_paths(self) -> pd.Series:
        """Return each row's normalised path, relative to the dataset's root."""
        paths = self.rows["file"].str.replace("\\", "/")
        return paths.map(lambda path: posixpath.normpath(posixpath.join(self.base_directory, path)))

    def hash_paths(self) -> pd.Series:
        """Return the hashes that the store records instead of file names."""
        return self.get_paths().map(lambda path: compute_hash(unicodedata.normalize("NFC", path)))

    def reject_duplicates(self, image_ids: pd.Series) -> None:
        """Raise ``StudyError`` if an image is listed twice in one set."""
        sets = unify_spellings(self.rows["set"]) if "set" in self.rows else ""
        is_duplicate = pd.DataFrame({"image": image_ids, "set": sets}).duplicated()
        reject_rows(self.name, self.rows["file"][is_duplicate], "this image is listed twice, and would count twice")


def get_images_path(dataset: Dataset) -> Path:
    return dataset.folder / expand_user(str(dataset.images))


def _get_labels_path(dataset: Dataset) -> Path | None:
    return dataset.folder / expand_user(dataset.labels) if dataset.labels else None


def load_rows(dataset: Dataset, required_columns: Sequence[str], sample_size: int | None, seed: int) -> SourceRows:
    """Read a custom local dataset. Raise ``ImagesMissingError`` if there is no image to read."""
    images_path = get_images_path(dataset)
    if parquet_paths := _find_image_parquet_files(
        images_path, _get_labels_path(dataset), dataset.config, dataset.split
    ):
        locations = [path.resolve() for path in parquet_paths]
        return parquet.load_rows(dataset, locations, required_columns, sample_size, seed, str(images_path))
    _require_directory(images_path)
    return SourceRows(read_images(images_path, _find_label_tables(dataset), required_columns))


def find_remaining_label_tables(dataset: Dataset) -> list[LabelTable]:
    """Return the label tables that still exist for a dataset whose images are missing."""
    labels_path = _get_labels_path(dataset)
    return [] if labels_path and not labels_path.exists() else _find_label_tables(dataset)


def relabel_record(record: SourceRows, tables: list[LabelTable], required_columns: Sequence[str]) -> SourceRows:
    """Join the current labels in ``tables`` with the image hashes in ``record``."""
    rows = concat_tables(tables, required_columns)
    if not migration.has_file_name_hashes(record.rows):
        label_columns = STANDARD_COLUMNS[1:]
        if not rows[label_columns].equals(standardize_labels(record.rows)[label_columns]):
            raise StudyError(
                f"{tables[0].name} has changed since its images were last read, and they are missing. "
                "Restore the images and run once, or revert the change."
            )
        return record
    image_hashes = dict(zip(record.rows["file_digest"], record.rows["image"], strict=True))
    for table in tables:
        path_hashes = table.hash_paths()
        unknown_files = table.rows["file"][~path_hashes.isin(image_hashes.keys())]
        reject_rows(table.name, unknown_files, "this image is missing, and the store has no hash of it. Restore it")
        table.reject_duplicates(path_hashes)
    return replace(record, rows=rows.assign(image=rows["file_digest"].map(image_hashes)))


def has_context_sets(images_path: Path, labels_path: Path | None) -> bool:
    """Check whether a local dataset has counterfactual sets for the values study. The Hub is not queried.

    Parameters
    ----------
    images_path : Path
        A directory or a Parquet file.
    labels_path : Path or None

    Returns
    -------
    bool
        Whether the labels have the columns ``set`` and ``context``.
    """
    images_path, labels_path = expand_user(images_path), expand_user(labels_path) if labels_path else None
    if parquet_paths := _find_image_parquet_files(images_path, labels_path, None, None):
        return {"set", "context"} <= set(parquet.read_column_names(parquet_paths[0]))
    labels_path = labels_path or _find_labels_file(images_path)
    if not labels_path and images_path.is_dir():
        metadata_paths, _ = layouts.select_metadata_files(_read_layout(images_path, None, None), lambda path: False)
        labels_path = images_path / metadata_paths[0] if metadata_paths else None
    if labels_path is None or not labels_path.is_file():
        return False
    return {"set", "context"} <= set(read_label_table(labels_path, {}).rows)


def _find_image_parquet_files(
    images_path: Path, labels_path: Path | None, config: str | None, split: str | None
) -> list[Path]:
    """Return the dataset's Parquet files with embedded images, if it has any."""
    if images_path.is_file():
        if not _is_image_parquet(images_path):
            raise StudyError(
                f"{images_path} is neither a directory nor Parquet with embedded images. Is it meant for --labels?"
            )
        if labels_path and labels_path.resolve() != images_path.resolve():
            raise StudyError(f"{images_path} contains its labels. Omit --labels.")
        return [images_path]
    if labels_path:
        return [labels_path] if labels_path.is_file() and _is_image_parquet(labels_path) else []
    if not images_path.is_dir() or _list_labels_files(images_path):
        return []
    layout = _read_layout(images_path, config, split)
    paths = [path for path in layout.paths if layouts.is_parquet(path) and parquet.has_images(images_path / path)]
    return [images_path / path for path in layouts.select_parquet_files(layout, paths)] if paths else []


def _is_image_parquet(path: Path) -> bool:
    return layouts.is_parquet(path.name) and parquet.has_images(path)


def _find_label_tables(dataset: Dataset) -> list[LabelTable]:
    """Read the labels file, or else the directory's only table, its metadata files or its subdirectory names."""
    directory, explicit_labels_path = get_images_path(dataset), _get_labels_path(dataset)
    labels_path = explicit_labels_path or _find_labels_file(directory)
    layout = None
    if not explicit_labels_path and directory.is_dir() and (not labels_path or layouts.is_metadata(labels_path.name)):
        layout = _read_layout(directory, dataset.config, dataset.split)
    is_config_declared = layout is not None and layout.is_config_declared
    if dataset.config and not is_config_declared and (labels_path or (layout and layout.paths)):
        raise StudyError(
            f"{directory} has no configs: it has no Parquet files with embedded images, and no {layouts.CARD_NAME} "
            "that declares configs. Omit 'config'."
        )
    if labels_path and not (layout and layout.is_split_declared):
        table = read_label_table(labels_path, dataset.columns)
        # "validation" is accepted because it is the default split of a registered dataset.
        if dataset.split and (dataset.split != "validation" or "split" in table.rows):
            raise StudyError(
                f"{labels_path} is read in full. Omit 'split', and pass a labels file for that split only."
            )
        return [_remove_excluded_rows(table, layout) if layout else table]
    if layout is None:
        return []
    return collect_label_tables(
        layout,
        dataset.columns,
        read_metadata=lambda path: read_label_table(directory / path, dataset.columns, posixpath.dirname(path)),
        has_image_content=lambda path: has_image_header(directory / path),
    )


def collect_label_tables(
    layout: layouts.Layout,
    column_mapping: Mapping[str, str],
    *,
    read_metadata: Callable[[str], LabelTable],
    has_image_content: Callable[[str], bool],
) -> list[LabelTable]:
    """Return the labels of the layout's split, from its metadata files or else from its directory names.

    Both callables take a path in the dataset. The list is empty if there is no image and no metadata file.
    """
    dataset_name = layout.dataset_name
    metadata_paths, image_paths = layouts.select_metadata_files(layout, has_image_content)
    if not metadata_paths and not image_paths:
        return []
    if not metadata_paths:
        rows = apply_column_mapping(layouts.infer_groups(layout, image_paths), column_mapping, dataset_name)
        return [LabelTable(dataset_name, rows)]
    tables = [_remove_excluded_rows(read_metadata(path), layout) for path in metadata_paths]
    if unlabelled_paths := sorted(set(image_paths).difference(*(table.get_paths() for table in tables))):
        raise StudyError(
            f"{dataset_name} has {metadata_paths[0]}, but no metadata file for {len(unlabelled_paths):,} of its "
            f"images, such as '{unlabelled_paths[0]}'. Add one to each directory, or remove them all to group by "
            "directory name."
        )
    return tables


def _remove_excluded_rows(table: LabelTable, layout: layouts.Layout) -> LabelTable:
    """Drop the rows whose images the dataset card assigns to another config or split."""
    if not layout.excluded_paths:
        return table
    return replace(table, rows=table.rows[~table.get_paths().isin(layout.excluded_paths)])


def read_label_table(path: Path, column_mapping: Mapping[str, str], base_directory: str = "") -> LabelTable:
    try:
        if "file" in column_mapping:
            rows = read_table(path, [normalize_column_name(column_mapping["file"])])
        else:
            rows = read_table(path, ["file"], FILE_COLUMN_ALIASES)
    except MissingColumnsError as error:
        hint = "In the study file, 'columns: {file: NAME}' selects the column of image paths."
        raise StudyError(f"{error} {hint}") from error
    rows = apply_column_mapping(rows, column_mapping, str(path))
    require_cells(path, rows, ["file"])
    return LabelTable(str(path), rows, base_directory)


def concat_tables(tables: Sequence[LabelTable], required_columns: Sequence[str]) -> pd.DataFrame:
    """Return the standardised and validated labels, with ``file_digest``. No image is read."""
    named_tables = [(table.name, table.rows.assign(file_digest=table.hash_paths())) for table in tables]
    return concat_label_tables(named_tables, required_columns, tables[0].name)


def read_images(directory: Path, tables: Sequence[LabelTable], required_columns: Sequence[str]) -> pd.DataFrame:
    """Return the labels in ``tables``, with each image's ``path`` and its content hash as ``image``."""
    _require_directory(directory)
    if not tables:
        raise ImagesMissingError(f"The directory {directory} contains no images.")
    rows = concat_tables(tables, required_columns)
    paths = [path for table in tables for path in _resolve_image_paths(table, directory)]
    return rows.assign(path=paths, image=[compute_hash(read_image_bytes(Path(path))) for path in paths])


def read_labelled_images(directory: Path, labels_path: Path, required_columns: Sequence[str]) -> pd.DataFrame:
    """Apply ``read_images`` to one labels file."""
    return read_images(directory, [read_label_table(labels_path, {})], required_columns)


def _require_directory(directory: Path) -> None:
    if not directory.is_dir():
        raise ImagesMissingError(f"There is no image directory {directory}.")


def _read_layout(directory: Path, config: str | None, split: str | None) -> layouts.Layout:
    paths = layouts.list_visible_files(directory)
    card_text = ""
    if layouts.CARD_NAME in paths:
        card_text = (directory / layouts.CARD_NAME).read_text(encoding="utf-8-sig", errors="replace")
    return layouts.build_layout(paths, card_text, config, split, str(directory))


def _find_labels_file(directory: Path) -> Path | None:
    """Return the only table at the top level of ``directory``, if it has one."""
    paths = _list_labels_files(directory) if directory.is_dir() else []
    if len(paths) > 1:
        raise StudyError(f"{directory} contains {len(paths)} tables. Pass the labels file as --labels.")
    return paths[0] if paths else None


def _list_labels_files(directory: Path) -> list[Path]:
    """Return the tables at the top level of ``directory``. A single CSV or Excel file takes precedence."""
    visible_paths = [path for path in sorted(directory.iterdir()) if not path.name.startswith((".", "~"))]
    table_paths = [path for path in visible_paths if path.suffix.lower() in SUFFIXES and path.is_file()]
    spreadsheet_paths = [path for path in table_paths if path.suffix.lower() not in (".jsonl", ".parquet")]
    if len(spreadsheet_paths) == 1:
        return spreadsheet_paths
    return [path for path in table_paths if not _is_image_parquet(path)]


def _resolve_image_paths(table: LabelTable, directory: Path) -> pd.Series:
    files = table.rows["file"]
    paths = files.map(_PathResolver(directory / table.base_directory).resolve_path)
    try:
        reason = f"no such image in {directory}. Pass the directory that the paths are relative to"
        reject_rows(table.name, files[paths == ""], reason)
    except StudyError as error:
        if paths.eq("").all() and not any(map(layouts.is_image, layouts.list_visible_files(directory))):
            raise ImagesMissingError(str(error)) from error
        raise
    table.reject_duplicates(paths)
    return paths


class _PathResolver:
    """Resolves the paths in a labels file, which may have been written on another machine, within one directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # The two differ if the directory is a symbolic link.
        self._absolute_directories = list(dict.fromkeys([Path(os.path.abspath(directory)), directory.resolve()]))

    def resolve_path(self, labelled_path: str) -> str:
        """Return the image's local path, or "" if there is no match or more than one."""
        labelled_path = labelled_path.replace("\\", "/")
        exact_path = os.path.join(self.directory, labelled_path)
        if os.path.isfile(exact_path):
            return os.path.normpath(exact_path)
        # Allow a different letter case, Unicode form or parent directory.
        components = [component for component in labelled_path.split("/") if component not in ("", ".", "..")]
        is_absolute = bool(re.match(r"/|~|[A-Za-z]:|file:", labelled_path))
        matches = []
        for relative_path in self._paths_by_name.get(_normalize_name(labelled_path.rsplit("/", 1)[-1]), []):
            prefix, suffix = components[: -len(relative_path.parts)], components[-len(relative_path.parts) :]
            if _normalize_name("/".join(suffix)) == _normalize_name(relative_path.as_posix()) and any(
                _matches_prefix(root, prefix, relative_path, is_absolute) for root in self._absolute_directories
            ):
                matches.append(self.directory / relative_path)
        return str(matches[0]) if len(matches) == 1 else ""

    @cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        paths: dict[str, list[Path]] = {}
        for parent, _, names in os.walk(self.directory):
            for name in names:
                paths.setdefault(_normalize_name(name), []).append(Path(parent, name).relative_to(self.directory))
        return paths


def _matches_prefix(directory: Path, prefix: list[str], relative_path: Path, is_absolute: bool) -> bool:
    """Return whether the ``prefix`` before ``relative_path`` can denote ``directory``. val/ never denotes train/."""
    prefix, ancestor = list(prefix), directory
    while prefix and _normalize_name(prefix[-1]) == _normalize_name(ancestor.name):
        prefix.pop()
        ancestor = ancestor.parent
    if not prefix:
        return True
    if os.path.isfile(ancestor.parent / prefix[-1] / directory.relative_to(ancestor) / relative_path):
        return False  # the row denotes a file of the same name in a sibling directory
    labelled_split, local_split = layouts.find_split_keyword(prefix[-1]), layouts.find_split_keyword(ancestor.name)
    if labelled_split and local_split:
        return labelled_split == local_split
    return ancestor != directory or is_absolute


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
