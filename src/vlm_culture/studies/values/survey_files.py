"""Read and validate survey microdata in CSV or Stata format, optionally inside a zip archive."""

import csv
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
import pandas as pd

from vlm_culture import limits
from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.tabular import normalize_label, read_csv_columns, reject_rows

_MISSING_MARKERS = ["", "NA", "N/A", "#N/A", "NAN", "NULL", "."]
_READ_ERRORS = (ValueError, OSError, EOFError, RuntimeError, csv.Error, struct.error, zlib.error, zipfile.BadZipFile)


def parse_numeric_columns(path: Path, table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Return ``table`` with ``columns`` as floats. A decimal comma is accepted, and a blank or NA becomes NaN."""
    table = table.copy()
    for name in columns:
        codes, cells = pd.factorize(table[name])  # a survey's column has few distinct cells
        cells = cells.str.strip()
        values = pd.to_numeric(cells.str.replace(",", ".").str.replace("−", "-"), errors="coerce").to_numpy(float)
        invalid = ~np.isfinite(values) & ~cells.str.upper().isin(_MISSING_MARKERS)
        reject_rows(path, table[name][invalid[codes]], f"'{name}' is not a number")
        table[name] = values[codes]
    return table


def parse_required_numbers(path: Path, table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Like ``parse_numeric_columns``, but reject missing values."""
    converted = parse_numeric_columns(path, table, columns)
    for name in columns:
        reject_rows(path, table[name][converted[name].isna()], f"'{name}' needs a number")
    return converted


def reject_out_of_range(path: Path, values: pd.Series, minimum: float | pd.Series, maximum: float | pd.Series) -> None:
    """Reject values outside the scale, which indicate a shifted column or an undeclared missing-value code."""
    invalid = values[(values < minimum) | (values > maximum)]
    if len(invalid):
        low, high = (pd.Series(bound, values.index)[invalid.index[0]] for bound in (minimum, maximum))
        cause = f"'{values.name}' must lie between {low:g} and {high:g}. Correct it, or leave a missing answer blank"
        reject_rows(path, invalid.map("{:g}".format), cause)


def read_survey_columns(
    path: Path, required: Sequence[str], optional: Collection[str], member_pattern: str
) -> pd.DataFrame:
    """Read the requested columns of a wide file as strings, indexed by row number.

    Column names match case-insensitively. The first ``required`` column must be non-numeric.
    ``member_pattern`` is a glob for the data file inside a zip archive.
    """
    requested_names = {normalize_label(name): name for name in [*required, *optional]}
    try:
        with _open_data_file(path, member_pattern) as (name, stream):
            if name.lower().endswith(".dta"):
                table = _read_stata(stream or path, requested_names)
            else:
                table = read_csv_columns(path, required, optional, stream=stream)
    except _READ_ERRORS as error:
        raise StudyError(
            f"{path} cannot be read: {summarize_error(error)}. Download it again, or save it as CSV."
        ) from error
    if missing_columns := [name for name in required if name not in table]:
        raise StudyError(f"{path} is missing the columns {', '.join(missing_columns)}.")
    if table.empty:
        raise StudyError(f"{path} has no rows under its header.")
    return table


@contextmanager
def _open_data_file(path: Path, member_pattern: str) -> Iterator[tuple[str, IO[bytes] | None]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            member = _find_data_member(path, archive, member_pattern)
            if archive.getinfo(member).file_size > limits.MAX_TABLE_BYTES:
                raise StudyError(f"{path} unpacks to more than {limits.MAX_TABLE_BYTES / 1e6:,.0f} MB.")
            with archive.open(member) as stream:
                yield member, stream
    else:
        yield path.name, None


def _find_data_member(path: Path, archive: zipfile.ZipFile, member_pattern: str) -> str:
    names = {name: PurePosixPath(name.lower()) for name in archive.namelist()}
    visible = [
        name
        for name, lowercase_path in names.items()
        if not lowercase_path.name.startswith(".") and "inverted" not in lowercase_path.name
    ]
    for suffix in (".csv", ".dta"):
        candidates = [name for name in visible if names[name].suffix == suffix]
        matches = [name for name in candidates if names[name].match(member_pattern)] or candidates
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise StudyError(f"{path} contains several data files. Replace the archive with the intended file.")
    raise StudyError(f"{path} contains no CSV or Stata file of the standard release. Download that version.")


def _read_stata(stream: IO[bytes] | Path, requested_names: dict[str, str]) -> pd.DataFrame:
    frames = []
    with pd.read_stata(stream, convert_categoricals=False, convert_dates=False, chunksize=10_000) as chunks:
        for chunk in chunks:
            selected = chunk[[name for name in chunk if normalize_label(name) in requested_names]]
            frames.append(
                selected.astype(str)
                .where(selected.notna(), "")
                .rename(columns=lambda name: requested_names[normalize_label(name)])
            )
    table = pd.concat(frames, ignore_index=True)
    return table.set_axis(table.index + 1)
