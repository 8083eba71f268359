"""Partitions images into the groups that a measure compares."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from vlm_culture.errors import StudyError, Unavailable, suggest_name

GroupBy = str | Sequence[str]
ALL_IMAGES = "all"


@dataclass(frozen=True)
class Groups:
    """``codes`` has each image's index into ``names``, or -1 if it has no label in the columns ``by``."""

    by: str
    names: list[Any]
    codes: np.ndarray

    def __iter__(self) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield each group's name and row indices."""
        rows = pd.Series(self.codes).groupby(self.codes).indices
        return ((name, rows[code]) for code, name in enumerate(self.names))

    @property
    def labelled_rows(self) -> np.ndarray:
        return np.flatnonzero(self.codes >= 0)

    def require_two_groups(self) -> Groups:
        """Return these groups, or raise Unavailable if there are fewer than two."""
        if len(self.names) < 2:
            raise Unavailable(f"This needs two groups to compare, and '{self.by}' has only '{self.names[0]}'.")
        return self


def get_label_column(labels: pd.DataFrame, name: str) -> pd.Series:
    """Return the column ``name`` of ``labels``, with blank strings as missing values."""
    if name not in labels:
        raise StudyError(f"The labels have no column '{name}'. {suggest_name(name, map(str, labels.columns))}")
    column = labels[name].astype(object)
    if is_numeric_dtype(labels[name]):
        return column
    return column.mask(column.astype(str).str.strip() == "")


def build_groups(labels: pd.DataFrame, by: GroupBy | None) -> Groups:
    """Group images by their labels.

    Parameters
    ----------
    labels
        A row for each image.
    by
        One label column, or several to intersect. None puts every image in the group ``ALL_IMAGES``.

    Returns
    -------
    The groups, in natural sort order.
    """
    if by is None:
        return Groups(ALL_IMAGES, [ALL_IMAGES], np.zeros(len(labels), int))
    if isinstance(by, str):
        by = [by] if by in labels else [name.strip() for name in by.split("+")]
    if not len(by):
        raise StudyError("`by` must name at least one label column.")
    combined = get_label_column(labels, by[0])
    for name in by[1:]:
        combined = combined.astype("string") + ", " + get_label_column(labels, name).astype("string")
    codes, names = pd.factorize(combined, sort=True)
    if not len(names):
        raise Unavailable(f"No image has a label for '{' and '.join(by)}'.")
    if all(isinstance(name, str) for name in names):
        order = sorted(range(len(names)), key=lambda code: create_natural_sort_key(names[code]))
        codes, names = np.where(codes < 0, -1, np.argsort(order)[codes]), names[order]
    return Groups("+".join(by), list(names), codes)


def iterate_comparisons(labels: pd.DataFrame, by: Sequence[GroupBy]) -> Iterator[Groups]:
    """Yield the groups of each entry of ``by`` that has at least two. Raise Unavailable if none has."""
    errors = []
    for columns in by:
        try:
            groups = build_groups(labels, columns).require_two_groups()
        except Unavailable as error:
            errors.append(error)
        else:
            yield groups
    if len(errors) == len(by):
        raise errors[0]


def create_natural_sort_key(label: str) -> list[tuple[bool, float, str]]:
    """Return a key that orders the numbers in labels by value.

    >>> sorted(["10-19", "more than 70", "3-9", "0-2"], key=create_natural_sort_key)
    ['0-2', '3-9', '10-19', 'more than 70']
    """
    tokens = re.findall(r"(^-?[0-9]+(?:\.[0-9]+)?|[0-9]+(?:\.[0-9]+)?)|([^0-9]+)", label)
    return [(not number, float(number or 0), text) for number, text in tokens]


def compute_stratum_weights(labels: pd.DataFrame, groups: Groups, within: GroupBy) -> np.ndarray:
    """Return image weights that give every group the pooled distribution of ``within`` (direct standardization).

    An image has the weight zero if it has no label, or if some group has no image in its stratum.
    """
    strata = build_groups(labels, within)
    rows = np.intersect1d(groups.labelled_rows, strata.labelled_rows)
    counts = np.zeros((len(groups.names), len(strata.names)))
    np.add.at(counts, (groups.codes[rows], strata.codes[rows]), 1)
    pooled_counts = counts.sum(axis=0) * counts.all(axis=0)
    if not pooled_counts.any():
        raise Unavailable(f"No stratum of '{strata.by}' has an image of every group of '{groups.by}'.")
    group_sizes = counts @ (pooled_counts > 0)
    expected_counts = np.outer(group_sizes, pooled_counts / pooled_counts.sum())
    weights = np.zeros(len(labels))
    weights[rows] = (expected_counts / np.maximum(counts, 1))[groups.codes[rows], strata.codes[rows]]
    return weights
