"""Clusters of correlated images, which intervals and tests resample as wholes, and operations on integer codes."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.types import is_numeric_dtype
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from vlm_culture.errors import StudyError

CLUSTER_ID = "cluster_id"  # the label column of correlated images that are not a counterfactual set


def assign_cluster_ids(labels: pd.DataFrame) -> np.ndarray:
    """Return each row's cluster id, from 0: the connected components over ``set``, ``image`` and ``cluster_id``.

    Parameters
    ----------
    labels
        A row for each image. Any of the three columns may be absent, and an empty cell links no rows.

    Returns
    -------
    An integer array with one id for each row.

    >>> assign_cluster_ids(pd.DataFrame({"set": ["a", "a", "", ""], "image": ["w", "x", "x", "z"]})).tolist()
    [0, 0, 0, 1]
    """
    row_count = len(labels)
    adjacency = sparse.eye_array(row_count, format="csr")
    for column in ("set", "image", CLUSTER_ID):
        if column in labels:
            codes = _factorize_labels(labels[column])
            rows = np.flatnonzero(codes >= 0)
            first_rows = rows[find_first_indices(codes[rows])][codes[rows]]
            adjacency += sparse.csr_array((np.ones(len(rows)), (rows, first_rows)), shape=(row_count, row_count))
    return connected_components(adjacency, directed=False)[1]


def _factorize_labels(labels: pd.Series) -> np.ndarray:
    """Return a code from 0 for each label, and -1 for an empty cell."""
    if not is_numeric_dtype(labels):
        labels = labels.astype("string").replace("", pd.NA)
    return pd.factorize(labels)[0]


def count_clusters(cluster_ids: np.ndarray) -> int:
    """Return the number of distinct ``cluster_ids``."""
    return len(pd.unique(cluster_ids))


def convert_mask_to_indices(mask: ArrayLike, row_count: int) -> np.ndarray:
    """Return the indices at which ``mask`` is true. An array of indices is rejected: it would select the wrong rows."""
    mask = np.asarray(mask)
    if mask.shape != (row_count,) or not (mask.dtype == bool or np.isin(mask, (0, 1)).all()):
        raise StudyError(
            f"The mask must be a boolean array of shape ({row_count},); got shape {mask.shape} and dtype {mask.dtype}."
        )
    return np.flatnonzero(mask)


def renumber_codes(codes: np.ndarray) -> np.ndarray:
    """Map ``codes`` to consecutive integers from 0, in the same order."""
    return np.unique(codes, return_inverse=True)[1]


def find_first_indices(codes: np.ndarray) -> np.ndarray:
    """Return the index of each distinct code's first occurrence, in ascending order of code."""
    return np.unique(codes, return_index=True)[1]


def sum_by_code(codes: np.ndarray, values: np.ndarray | sparse.csr_array, code_count: int | None = None) -> np.ndarray:
    """Sum the rows of ``values`` that share a code. Sparse ``values`` give a sparse result."""
    shape = (code_count or int(codes.max(initial=-1)) + 1, len(codes))
    return sparse.csr_array((np.ones(len(codes), np.float32), (codes, np.arange(len(codes)))), shape=shape) @ values


def average_by_code(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Average the rows of the two-dimensional ``values`` that share a code."""
    return sum_by_code(codes, values) / np.bincount(codes)[:, None]
