"""Normalisation of labels and column names, and errors that identify invalid cells by row number."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from vlm_culture.errors import StudyError

_ASCII_PUNCTUATION = str.maketrans("‘’–—", "''--")
_MAX_REPORTED_ROWS = 5


def normalize_label(text: str) -> str:
    """Normalise Unicode form, case, whitespace, underscores and a final period, for comparing labels.

    >>> normalize_label(" Latino_Hispanic "), normalize_label("Ｍａｌｅ.")
    ('latino hispanic', 'male')
    """
    return " ".join(unicodedata.normalize("NFKC", text).replace("_", " ").split()).casefold().removesuffix(".")


def normalize_column_name(text: str) -> str:
    """Convert a column name to lower case with underscores.

    >>> normalize_column_name(" Body-Type")
    'body_type'
    """
    return re.sub(r"[ -]", "_", normalize_label(text))


def get_label_key(label: str) -> str:
    """Return the normalised label, with ASCII apostrophes and dashes, and no decimal zeros on an integer.

    >>> get_label_key("Côte d’Ivoire"), get_label_key("12.0"), get_label_key("1.10")
    ("côte d'ivoire", '12', '1.10')
    """
    return re.sub(r"^(-?\d+)\.0+$", r"\1", normalize_label(label).translate(_ASCII_PUNCTUATION))


def unify_spellings(
    labels: pd.Series, canonical_labels: Iterable[str] = (), aliases: Mapping[str, str] | None = None
) -> pd.Series:
    """Give one spelling to labels that differ only in case, whitespace or punctuation style.

    Parameters
    ----------
    labels : pandas.Series of str
    canonical_labels : iterable of str
        Preferred spellings. Any other label takes its most frequent spelling, with ties broken alphabetically.
    aliases : mapping of str to str, optional
        Other names of canonical labels. An alias is not applied if ``labels`` also contains its target.

    Returns
    -------
    pandas.Series of str
    """
    spellings = {get_label_key(label): label for label in canonical_labels}
    by_frequency = labels.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    keys = {label: get_label_key(label) for label in by_frequency}
    for alias, target in (aliases or {}).items():
        target_key = get_label_key(target)
        if target_key in spellings and target_key not in keys.values():
            spellings.setdefault(get_label_key(alias), spellings[target_key])
    return labels.map({label: spellings.setdefault(key, label) for label, key in keys.items()})


def reject_rows(path: Path | str, invalid_cells: pd.Series, reason: str) -> None:
    """Raise ``StudyError`` unless ``invalid_cells`` is empty.

    Parameters
    ----------
    path : Path or str
        The table's name in the message.
    invalid_cells : pandas.Series of str
        The cells to report, indexed by row number.
    reason : str
        Why they are invalid.
    """
    if len(invalid_cells):
        reported = invalid_cells.head(_MAX_REPORTED_ROWS)
        rows = ", ".join(f"row {number}" + (f" ('{cell[:80]}')" if cell else "") for number, cell in reported.items())
        omitted_count = len(invalid_cells) - len(reported)
        suffix = f" and {omitted_count:,} more" if omitted_count else ""
        raise StudyError(f"{path}, {rows}{suffix}: {reason}.")


def require_cells(path: Path | str, table: pd.DataFrame, columns: Iterable[str]) -> None:
    """Raise ``StudyError`` if one of ``columns`` has an empty cell.

    Parameters
    ----------
    path : Path or str
        The table's name in the message.
    table : pandas.DataFrame
        String cells, indexed by row number.
    columns : iterable of str
    """
    for column in columns:
        reject_rows(path, table[column][table[column] == ""], f"'{column}' is empty")
