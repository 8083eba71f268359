"""Operations on tables of results: concatenation over models, q-values, and notes on missing values."""

from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from vlm_culture.scores import Scores


def for_each(scored: Iterable[Scores], measure: Callable[..., pd.DataFrame], **options: Any) -> pd.DataFrame:
    """Apply one measure to several models' scores.

    Parameters
    ----------
    scored
        Each model's scores.
    measure, **options
        The measure, and its keyword arguments.

    Returns
    -------
    The concatenated tables, with the columns ``model`` and ``dataset``.
    """
    tables = [measure(scores, **options).assign(model=scores.model, dataset=scores.dataset) for scores in scored]
    table = pd.concat(tables, ignore_index=True)
    return table[["model", *table.columns.drop("model")]]


def add_q_values(table: pd.DataFrame, within: list[str]) -> pd.DataFrame:
    """Control the false discovery rate by the procedure of Benjamini and Hochberg (1995).

    Parameters
    ----------
    table
        A table with the column ``p``. Rows in which it is missing do not count as tests.
    within
        The columns that identify a family of tests.

    Returns
    -------
    ``table`` with the column ``q``. Of m p-values in ascending order, the k-th has q = min over j >= k of m p_j / j.
    """
    from scipy.stats import false_discovery_control  # scipy.stats takes half a second to import

    tests = table[table["p"].notna()]
    return table.assign(q=tests.groupby(within, observed=True)["p"].transform(false_discovery_control))


def add_missing_value_notes(table: pd.DataFrame, **reasons: str) -> pd.DataFrame:
    """State why values are missing.

    Parameters
    ----------
    table
        Any table of results.
    **reasons
        For each column, the reason for a missing value. A row gets only the first reason that applies.

    Returns
    -------
    ``table`` with ``note`` as its last column. A reason precedes any existing note.
    """
    notes = table["note"].fillna("") if "note" in table else pd.Series("", table.index)
    has_reason = pd.Series(False, table.index)
    for column, reason in reasons.items():
        needs_reason = table[column].isna() & ~has_reason
        notes = notes.where(~needs_reason, (reason + "; " + notes).str.removesuffix("; "))
        has_reason |= needs_reason
    return table.drop(columns="note", errors="ignore").assign(note=notes)
