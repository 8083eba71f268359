"""Parquet files with embedded images, local or on the Hub, and the cache into which images are extracted.

The label columns are read first. Only the row groups with sampled images are then streamed, and those images are
cached under their content hashes, so that a later run needs no network.
"""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import constants

from vlm_culture.datasets.images import check_image_header, check_image_size
from vlm_culture.datasets.labels import apply_column_mapping, concat_label_tables, sample_rows_by_position
from vlm_culture.datasets.records import SourceRows
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError, suggest_name, summarize_error
from vlm_culture.progress import track_progress
from vlm_culture.store import compute_hash, write_file_atomically
from vlm_culture.tabular import is_binary_type, normalize_column_name, read_parquet

type Location = Path | str  # a local path, or an hf:// URL


def has_images(location: Location) -> bool:
    with _open_parquet(location) as file:
        return bool(_list_image_columns(file.schema_arrow))


def read_column_names(location: Location) -> list[str]:
    with _open_parquet(location) as file:
        return [normalize_column_name(name) for name in file.schema_arrow.names]


def read_labels(location: Location) -> pd.DataFrame:
    """Read the non-binary columns, indexed by row number, from 1."""
    with _open_parquet(location) as file:
        return read_parquet(location, file)


def load_rows(
    dataset: Dataset,
    locations: Sequence[Location],
    required_columns: Sequence[str],
    sample_size: int | None,
    seed: int,
    dataset_name: str,
) -> SourceRows:
    """Read the labels of a custom dataset, and extract the images of a sample."""
    column_mapping = {target: source for target, source in dataset.columns.items() if target != "file"}
    tables = [
        apply_column_mapping(read_labels(location), column_mapping, dataset_name).assign(file=str(location))
        for location in locations
    ]
    if all(table.empty for table in tables):
        raise StudyError(f"{dataset_name} has no rows.")
    all_rows = concat_label_tables(list(zip(map(str, locations), tables, strict=True)), required_columns, dataset_name)
    all_rows["file_row"] = np.concatenate([table.index for table in tables])
    sample = sample_rows_by_position(all_rows, sample_size, seed)
    rows = extract_images(sample, dataset.columns.get("file"), dataset.label)
    return SourceRows(rows, sample_size=sample_size if len(rows) < len(all_rows) else None, is_sampled_by_position=True)


def extract_images(rows: pd.DataFrame, image_column: str | None, progress_label: str) -> pd.DataFrame:
    """Cache the image at each ``file`` and ``file_row``, and replace those columns with ``image`` and ``path``."""
    rows = rows.copy()
    with track_progress(f"{progress_label}: copying images", len(rows)) as advance:
        for location, file_rows in rows.groupby("file"):
            keys = []
            for key in _extract_file_images(str(location), image_column, file_rows["file_row"].tolist()):
                keys.append(key)
                advance(1)
            rows.loc[file_rows.index, "image"] = keys
    return add_cache_paths(rows.drop(columns=["file", "file_row"]))


def _extract_file_images(location: str, image_column: str | None, row_numbers: list[int]) -> Iterator[str]:
    """Cache the images at ``row_numbers`` unless an earlier run did, and yield their hashes."""
    request_hash = compute_hash([location, _get_file_signature(location), image_column, row_numbers])
    index_path = _get_cache_directory() / f"{request_hash}.json"
    if index_path.exists():
        keys = json.loads(index_path.read_text())
        if are_images_cached(keys):
            yield from keys
            return
    keys = []
    with _open_parquet(location) as file:
        column = _select_image_column(location, file.schema_arrow, image_column)
        for row_number, data in _iter_image_bytes(file, column, set(row_numbers)):
            if not data:
                raise StudyError(f"{location}, row {row_number}: there is no image data. Embed the images in the file.")
            keys.append(cache_image(data, f"in {location}, row {row_number},"))
            yield keys[-1]
    _write_cache_file(index_path, json.dumps(keys).encode())


def _get_file_signature(location: str) -> list[object]:
    """Return values that change whenever the file is written."""
    if location.startswith("hf://"):
        filesystem, path = fsspec.url_to_fs(location)
        info = filesystem.info(path)
        return [info["size"], info.get("mtime"), info.get("blob_id")]
    status = Path(location).stat()
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def _iter_image_bytes(file: pq.ParquetFile, column: str, row_numbers: set[int]) -> Iterator[tuple[int, bytes | None]]:
    """Yield each of ``row_numbers``, counted from 1, with its image data, in ascending order."""
    end = 1
    for group_index in range(file.num_row_groups):
        start, end = end, end + file.metadata.row_group(group_index).num_rows
        if row_numbers.isdisjoint(range(start, end)):
            continue
        batches = file.iter_batches(16, row_groups=[group_index], columns=[column])
        cells = (cell for batch in batches for cell in batch[column])
        for row_number, cell in enumerate(cells, start):
            if row_number in row_numbers:
                value = cell.as_py()
                yield row_number, value["bytes"] if isinstance(value, dict) else value


def _list_image_columns(schema: pa.Schema) -> list[str]:
    """Return the columns of Hugging Face's image type, a struct with ``bytes``, and then the plain binary ones."""
    binary_fields = [field for field in schema if is_binary_type(field.type)]
    struct_fields = [field for field in binary_fields if pa.types.is_struct(field.type)]
    image_columns = [field.name for field in struct_fields if field.type.get_field_index("bytes") >= 0]
    return image_columns + [field.name for field in binary_fields if not pa.types.is_nested(field.type)]


def _select_image_column(location: Location, schema: pa.Schema, requested_column: str | None) -> str:
    columns = {normalize_column_name(name): name for name in _list_image_columns(schema)}
    if not columns:
        raise StudyError(f"{location} has no column of embedded images.")
    name = normalize_column_name(requested_column or "image")
    if name in columns:
        return columns[name]
    if requested_column:
        hint = suggest_name(requested_column, columns)
        raise StudyError(f"{location} has no image column '{requested_column}'. {hint}")
    if len(columns) > 1:
        raise StudyError(f"{location} has images in {', '.join(columns)}. Choose one with 'columns: {{file: NAME}}'.")
    return next(iter(columns.values()))


@contextmanager
def _open_parquet(location: Location) -> Iterator[pq.ParquetFile]:
    is_remote = str(location).startswith("hf://")
    try:
        if is_remote:
            filesystem, path = fsspec.url_to_fs(location)
            # Read-ahead would download the images between label columns. pre_buffer coalesces adjacent columns.
            with filesystem.open(path, cache_type="none") as stream:
                yield pq.ParquetFile(stream, pre_buffer=True)
        else:
            with pq.ParquetFile(location, buffer_size=2**20) as file:
                yield file
    except (pa.ArrowException, OSError) as error:
        if is_remote and isinstance(error, OSError):
            raise  # a network error, which the caller reports
        raise StudyError(f"{location} cannot be read as Parquet: {summarize_error(error)}") from error


def cache_image(data: bytes, name: str) -> str:
    """Validate and cache one image, and return its hash. ``name`` identifies it in error messages."""
    check_image_size(len(data), name)
    check_image_header(io.BytesIO(data), name)
    key = compute_hash(data)
    _write_cache_file(_get_cache_path(key), data)
    return key


def are_images_cached(keys: Sequence[str] | pd.Series) -> bool:
    return all(_get_cache_path(key).exists() for key in keys)


def add_cache_paths(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(path=[str(_get_cache_path(key)) for key in rows["image"]])


def _get_cache_directory() -> Path:
    return Path(constants.HF_ASSETS_CACHE, "vlm-culture", "images")


def _get_cache_path(key: str) -> Path:
    return _get_cache_directory() / key[:2] / key


def _write_cache_file(path: Path, data: bytes) -> None:
    try:
        write_file_atomically(path, data)
    except OSError as error:
        raise StudyError(
            f"Cannot write {path}: {error.strerror}. Free disk space, or set HF_HOME to another directory."
        ) from error
