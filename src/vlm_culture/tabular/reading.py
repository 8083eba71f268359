"""Readers for CSV, Excel, JSON Lines and Parquet tables. Every cell is read as a string."""

import codecs
import csv
import io
import json
import math
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import batched, chain, islice
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from vlm_culture import limits
from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.tabular.cells import normalize_column_name

SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
_SEPARATORS = ",;\t|"
_MAX_HEADER_ROWS = 50
_BATCH_ROWS = 10_000
_SAMPLE_ROWS = 1000
_MAX_STRICTLY_DECODED_BYTES = 20_000_000

type _Row = tuple[int, list[str]]  # a row's number in its file, from 1, and its cells


class MissingColumnsError(StudyError):
    """A table lacks a required column."""


@dataclass(frozen=True)
class _Schema:
    """The normalised names of a table's ``required`` columns, and ``aliases`` from other names to those."""

    required: Sequence[str]
    aliases: Mapping[str, str]

    def resolve_names(self, header: Iterable[str]) -> list[str]:
        """Normalise ``header``. An alias is not applied if the header also contains its target."""
        names = [normalize_column_name(cell) for cell in header]
        renames = {alias: target for alias, target in self.aliases.items() if target not in names}
        return [renames.get(name, name) for name in names]

    def find_missing_columns(self, header: Iterable[str]) -> list[str]:
        names = self.resolve_names(header)
        return [name for name in self.required if name not in names]

    def find_header_index(self, rows: Iterable[Sequence[str]]) -> int | None:
        return next((index for index, row in enumerate(rows) if not self.find_missing_columns(row)), None)

    def format_columns(self) -> str:
        return "; ".join(
            " or ".join([name, *(alias for alias, target in self.aliases.items() if target == name)])
            for name in self.required
        )


def read_table(
    path: Path, required: Sequence[str], aliases: Mapping[str, str] | None = None, *, verbatim: Sequence[str] = ()
) -> pd.DataFrame:
    """Read every column of a CSV, Excel, JSON Lines or Parquet file. Empty rows and repeated headers are dropped.

    Parameters
    ----------
    path : Path
    required : sequence of str
        Normalised column names. The header is the first row that has them all.
    aliases : mapping of str to str, optional
        Other names of columns, each with the name that replaces it.
    verbatim : sequence of str
        Columns whose cells keep their surrounding whitespace.

    Returns
    -------
    pandas.DataFrame
        String cells under normalised column names, indexed by row number in the file, from 1.
    """
    _check_file_size(path, limits.MAX_TABLE_BYTES)
    schema = _Schema(required, aliases or {})
    if read_typed_cells := {".jsonl": _read_json_lines, ".parquet": _read_parquet_file}.get(path.suffix.lower()):
        cells = read_typed_cells(path)
        if schema.find_missing_columns(cells.columns):
            raise MissingColumnsError(f"{path} lacks one of the columns: {schema.format_columns()}.")
    else:
        try:
            cells = _read_workbook(path, schema) if zipfile.is_zipfile(path) else _read_csv(path, schema)
        except (ValueError, KeyError, OSError, csv.Error, zipfile.BadZipFile) as error:
            raise StudyError(f"{path} cannot be read as CSV or .xlsx: {summarize_error(error)}") from error

    names = schema.resolve_names(cells.columns)
    table = _strip_cells(path, cells, names)
    is_repeated_header = table.eq(pd.Series({name: name for name in table})).all(axis=1)
    is_data = table.ne("").any(axis=1) & ~is_repeated_header
    for name in verbatim:
        table[name] = cells.iloc[:, names.index(name)].fillna("")
    if not is_data.any():
        raise StudyError(f"{path} has no rows under its header.")
    return table[is_data]


def read_csv_columns(
    path: Path, required: Sequence[str], optional: Collection[str] = (), *, stream: IO[bytes] | None = None
) -> pd.DataFrame:
    """Read some columns of a wide, machine-written CSV file, without holding the other columns in memory.

    A short row is an error, since it indicates a truncated file. Trailing separators and R's unnamed column of row
    numbers are accepted. In a ``stream`` or a file above 20 MB, invalid UTF-8 is replaced, so read only ASCII codes.

    Parameters
    ----------
    path : Path
    required, optional : sequence of str
        Column names, matched after normalisation. The first required column must be non-numeric.
    stream : binary file, optional
        A seekable stream to read instead of ``path``, such as a member of a zip archive.

    Returns
    -------
    pandas.DataFrame
        String cells under the requested names, indexed by row number in the file, from 1. It may have no rows.
    """
    requested_names = {normalize_column_name(name): name for name in [*required, *optional]}
    schema = _Schema([normalize_column_name(name) for name in required], {})
    is_strict = stream is None and path.stat().st_size <= _MAX_STRICTLY_DECODED_BYTES
    with _open_text(path, stream, is_strict=is_strict) as text:
        header, separator, rows = _parse_csv(path, text, schema)
        names = schema.resolve_names(header)
        indices = [index for index, name in enumerate(names) if name in requested_names]
        rows = ((number, cells) for number, cells in rows if cells != header)
        sample = list(islice(rows, _SAMPLE_ROWS))
        offset = int(_has_row_numbers([cells for _, cells in sample], len(header), names.index(schema.required[0])))
        min_cell_count = offset + max(index for index, name in enumerate(names) if name) + 1

        def select_cells(number: int, cells: list[str]) -> _Row:
            if len(cells) < min_cell_count or any(map(str.strip, cells[offset + len(header) :])):
                raise _create_row_length_error(path, number, len(cells), len(header), separator)
            return number, [cells[offset + index] for index in indices]

        selected_names = [requested_names[names[index]] for index in indices]
        selected_cells = _build_frame((select_cells(*row) for row in chain(sample, rows)), selected_names)
    return _strip_cells(path, selected_cells, selected_names)


def read_parquet(path: Path | str, file: pq.ParquetFile) -> pd.DataFrame:
    """Read every row and every non-binary column of an open Parquet file.

    Parameters
    ----------
    path : Path or str
        The file's name in error messages.
    file : pyarrow.parquet.ParquetFile

    Returns
    -------
    pandas.DataFrame
        String cells under normalised column names, indexed by row number, from 1.
    """
    cells = _read_parquet_cells(path, file)
    return _strip_cells(path, cells, [normalize_column_name(name) for name in cells.columns])


def read_text(path: Path, limit: int) -> str:
    """Decode a file in UTF-8, or in UTF-16 with a byte order mark. A legacy code page cannot be detected reliably.

    Parameters
    ----------
    path : Path
    limit : int
        The maximum file size, in bytes.

    Returns
    -------
    str
    """
    _check_file_size(path, limit)
    data = path.read_bytes()
    try:
        return data.decode(_detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = len(error.object[: error.start + 1].splitlines())
        raise StudyError(
            f"{path}, line {line_number}: the byte 0x{error.object[error.start]:02X} is not valid "
            f"{error.encoding.upper()}. A legacy encoding, such as Windows-1252, Windows-1251, GBK or Mac Roman, "
            "cannot be identified from the bytes. Save the file as UTF-8 (in Excel, as 'CSV UTF-8')."
        ) from error


def is_binary_type(data_type: pa.DataType) -> bool:
    """Return whether an Arrow type is binary, or has a binary field at any depth."""
    if pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type) or pa.types.is_binary_view(data_type):
        return True
    return any(is_binary_type(data_type.field(index).type) for index in range(data_type.num_fields))


def _check_file_size(path: Path, limit: int) -> None:
    if not path.is_file():
        raise StudyError(f"There is no file {path}.")
    if path.stat().st_size > limit:
        raise StudyError(f"{path} is larger than the limit of {limit / 1e6:,.0f} MB.")


def _detect_encoding(prefix: bytes) -> str:
    return "utf-16" if prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _strip_cells(path: Path | str, cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Strip whitespace from ``cells`` and rename the columns to ``names``. Unnamed columns are dropped."""
    columns = {}
    for index, name in enumerate(names):
        if name in columns:
            raise StudyError(f"{path} has two columns called '{name}'.")
        if name:
            columns[name] = cells.iloc[:, index].fillna("").str.strip()
    return pd.DataFrame(columns, index=cells.index)


# CSV


@contextmanager
def _open_text(path: Path, stream: IO[bytes] | None = None, *, is_strict: bool = True) -> Iterator[IO[str]]:
    """Decode ``stream``, or else ``path``, incrementally and with universal newlines."""
    with nullcontext(stream) if stream else path.open("rb") as binary:
        encoding = _detect_encoding(binary.read(2))
        binary.seek(0)
        try:
            with io.TextIOWrapper(binary, encoding, errors="strict" if is_strict else "replace") as text:
                yield text
        except UnicodeDecodeError:
            read_text(path, limits.MAX_TABLE_BYTES)  # raises an error with the line number
            raise


def _parse_csv(path: Path, text: IO[str], schema: _Schema) -> tuple[list[str], str, Iterator[_Row]]:
    """Return the header, the first separator that splits it into the required columns, and the non-empty rows."""
    first_lines = list(islice(text, _MAX_HEADER_ROWS))
    missing_columns = list(schema.required)
    for separator in _SEPARATORS:
        for index, cells in enumerate(csv.reader(first_lines, delimiter=separator, skipinitialspace=True)):
            missing_columns = min(missing_columns, schema.find_missing_columns(cells), key=len)
            if cells and not missing_columns:
                return cells, separator, _iter_rows(path, chain(first_lines, text), separator, index + 1)
    is_partial_match = len(missing_columns) < len(schema.required)
    detail = f" The closest row lacks: {', '.join(missing_columns)}." if is_partial_match else ""
    raise MissingColumnsError(f"{path} has no header row with the columns: {schema.format_columns()}.{detail}")


def _iter_rows(path: Path, lines: Iterable[str], separator: str, header_number: int) -> Iterator[_Row]:
    # The appended line parses as an empty row, unless it continues an unterminated quoted cell.
    reader = csv.reader(chain(lines, ["\n"]), delimiter=separator, skipinitialspace=True)
    previous_row: _Row = (0, [])
    for row in enumerate(reader, 1):
        if previous_row[0] > header_number and any(map(str.strip, previous_row[1])):
            yield previous_row
        previous_row = row
    if previous_row[1]:
        raise StudyError(f'{path}, row {previous_row[0]}: a quote is never closed. Remove the stray quote (").')


def _build_frame(rows: Iterable[_Row], columns: list[str]) -> pd.DataFrame:
    """Convert ``rows`` in batches, since Python strings take several times the memory of Arrow's."""
    frames = [
        pd.DataFrame([cells for _, cells in batch], [number for number, _ in batch], columns, dtype=str)
        for batch in batched(rows, _BATCH_ROWS, strict=False)
    ]
    return pd.concat(frames) if frames else pd.DataFrame(columns=columns, dtype=str)


def _read_csv(path: Path, schema: _Schema) -> pd.DataFrame:
    """Read every column. A short row is padded with empty cells."""
    previous_limit = csv.field_size_limit(limits.MAX_TABLE_BYTES)
    try:
        with _open_text(path) as text:
            header, separator, rows = _parse_csv(path, text, schema)

            def pad_cells(number: int, cells: list[str]) -> _Row:
                if len(cells) > len(header):
                    raise _create_row_length_error(path, number, len(cells), len(header), separator)
                return number, cells + [""] * (len(header) - len(cells))

            table = _build_frame((pad_cells(*row) for row in rows), header)
    finally:
        csv.field_size_limit(previous_limit)
    _check_quotes(path, table, separator)
    return table


def _create_row_length_error(path: Path, number: int, cell_count: int, column_count: int, separator: str) -> StudyError:
    remedy = f"Put quotes around cells that contain '{separator}', and remove any stray quote."
    if cell_count < column_count:
        remedy = "The file may be truncated: download it again."
    return StudyError(f"{path}, row {number}: it has {cell_count} cells, and the header has {column_count}. {remedy}")


def _has_row_numbers(rows: list[list[str]], column_count: int, text_column_index: int) -> bool:
    """Return whether each row starts with a number that has no column in the header, as R writes them.

    A trailing separator also makes a row longer than the header, but leaves the text column at its own index.
    """
    if not rows or not all(len(cells) > column_count and cells[0].strip().isdigit() for cells in rows):
        return False
    has_last_cell = any(cells[column_count].strip() for cells in rows)
    return has_last_cell or not re.match(r"\s*[^\W\d]", rows[0][text_column_index])


def _check_quotes(path: Path, cells: pd.DataFrame, separator: str) -> None:
    """Raise ``StudyError`` if a line of a multi-line cell parses as a row, as it does between two stray quotes."""

    @cache
    def get_patterns(column_index: int) -> set[str]:
        return {_get_cell_pattern(cell) for cell in cells.iloc[:, column_index].unique()}

    column_count = cells.shape[1]
    for column_index in range(column_count):
        column = cells.iloc[:, column_index]
        # The line with the closing quote has every field up to that column. If there are none, use complete lines.
        min_field_count = column_index + 1 if column_index else column_count
        for row_number, cell in column[column.str.contains("\n", regex=False)].items():
            lines = [line.split(separator)[:column_count] for line in cell.split("\n")]
            if any(_is_row(fields, column_index, get_patterns) for fields in lines if len(fields) >= min_field_count):
                raise StudyError(
                    f"{path}, row {row_number}: a quote opens a cell of {len(lines):,} lines that contains other "
                    'rows of the table. Remove the stray quote ("), or quote the whole cell and double the quote.'
                )


def _is_row(fields: list[str], quoted_index: int, get_patterns: Callable[[int], set[str]]) -> bool:
    """Return whether at least half of the non-empty, unquoted ``fields`` match a cell of their column."""
    matches = [
        _get_cell_pattern(field) in get_patterns(index)
        for index, field in enumerate(fields)
        if index != quoted_index and field.strip()
    ]
    return any(matches) and 2 * sum(matches) >= len(matches)


def _get_cell_pattern(cell: str) -> str:
    """Reduce a file name to its suffix, and each number to 0.

    >>> _get_cell_pattern("in/Ann.JPG"), _get_cell_pattern("set 12"), _get_cell_pattern(" Black")
    ('.jpg', 'set 0', 'black')
    """
    text = cell.strip().casefold()
    suffix = re.search(r"\.[a-z]\w{1,4}$", text)
    return suffix[0] if suffix else re.sub(r"\d+", "0", text)


# Excel


def _read_workbook(path: Path, schema: _Schema) -> pd.DataFrame:
    """Read the only visible worksheet that has the required columns."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
            raise StudyError(f"{path} unpacks to more than {limits.MAX_WORKBOOK_BYTES / 1e6:,.0f} MB.")
    tables = {}
    with pd.ExcelFile(path, engine="openpyxl") as workbook:
        hidden_titles = [sheet.title for sheet in workbook.book.worksheets if sheet.sheet_state != "visible"]
        for title in workbook.sheet_names:
            if title in hidden_titles:
                continue
            cells = pd.read_excel(workbook, title, header=None, dtype=str, na_filter=False)
            header_index = schema.find_header_index(cells.head(_MAX_HEADER_ROWS).to_numpy().tolist())
            if header_index is not None:
                table = cells.set_axis(cells.iloc[header_index].tolist(), axis=1).set_axis(cells.index + 1)
                tables[str(title)] = table.iloc[header_index + 1 :]
    if not tables:
        detail = f" Hidden sheets are not read: {', '.join(hidden_titles)}." if hidden_titles else ""
        raise MissingColumnsError(f"{path} has no header row with the columns: {schema.format_columns()}.{detail}")
    if len(tables) > 1:
        raise StudyError(
            f"{path} has {len(tables)} sheets with the columns ({schema.format_columns()}): {', '.join(tables)}. "
            "Put all rows in one sheet, and hide or delete the others."
        )
    return next(iter(tables.values()))


# JSON Lines and Parquet


def _read_json_lines(path: Path) -> pd.DataFrame:
    rows = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", read_text(path, limits.MAX_TABLE_BYTES)), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line, object_pairs_hook=_build_json_object)
            if not isinstance(row, dict):
                raise ValueError("the value is not an object")
            rows[number] = {name: _format_cell(value) for name, value in row.items()}
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else summarize_error(error)
            raise StudyError(f"{path}, row {number}: {reason}. Write one JSON object on each line.") from error
    return pd.DataFrame(list(rows.values()), index=list(rows), dtype=str)


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for key, value in pairs:
        if normalize_column_name(key) in fields:
            raise ValueError(f"the key '{key[:80]}' occurs twice")
        fields[normalize_column_name(key)] = value
    return fields


def _read_parquet_file(path: Path) -> pd.DataFrame:
    try:
        with pq.ParquetFile(path) as file:
            return _read_parquet_cells(path, file)
    except (pa.ArrowException, OSError) as error:
        raise StudyError(f"{path} cannot be read as Parquet: {summarize_error(error)}") from error


def _read_parquet_cells(path: Path | str, file: pq.ParquetFile) -> pd.DataFrame:
    """Read the non-binary columns. Class indices are replaced by the names in the Hugging Face metadata."""
    schema, row_count = file.schema_arrow, file.metadata.num_rows
    names = [field.name for field in schema if not is_binary_type(field.type)]
    size_error = StudyError(f"The labels in {path} unpack to more than {limits.MAX_TABLE_BYTES / 1e6:,.0f} MB.")
    byte_count = 8 * row_count * len(schema)  # the overhead of each cell
    if byte_count > limits.MAX_TABLE_BYTES:
        raise size_error
    batches = []
    for batch in file.iter_batches(1024, columns=names):
        byte_count += batch.nbytes
        if byte_count > limits.MAX_TABLE_BYTES:
            raise size_error
        batches.append(batch)
    try:
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        class_names = {name: _get_class_names(features.get(name)) for name in names}
    except (ValueError, AttributeError, RecursionError) as error:
        raise StudyError(f"{path} has invalid Hugging Face metadata. Save the dataset again.") from error
    columns = {
        name: [_format_cell(value, class_names[name]) for batch in batches for value in batch[name].to_pylist()]
        for name in names
    }
    return pd.DataFrame(columns, index=range(1, row_count + 1), dtype=str)


def _get_class_names(feature: Any) -> list[str]:
    """Return the names of a ``ClassLabel`` feature, or of a list of them."""
    if isinstance(feature, list) and feature:
        return _get_class_names(feature[0])
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") == "ClassLabel":
        return feature.get("names", [])
    return _get_class_names(feature.get("feature"))


def _format_cell(value: Any, class_names: Sequence[str] = ()) -> str:
    """Format a typed value as it would appear in CSV. The class index -1 means unlabelled.

    >>> [_format_cell(value) for value in (3.0, None, math.nan, ["cup", "mug"])], _format_cell(1, ["cup", "mug"])
    (['3', '', '', 'cup, mug'], 'mug')
    """
    if isinstance(value, list):
        return ", ".join(_format_cell(element, class_names) for element in value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if class_names and isinstance(value, int) and value < len(class_names):
        return class_names[value] if value >= 0 else ""
    return str(value)
