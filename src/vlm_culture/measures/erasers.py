"""Linear concept erasure: baselines that remove group information from embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg

from vlm_culture.errors import StudyError
from vlm_culture.measures.groups import build_groups

_RANK_TOLERANCE = 1e-4  # relative singular values below this are the rounding error of stored embeddings


@dataclass(frozen=True)
class Eraser:
    """The map x -> x - (x - center) @ coefficients @ directions. Each row of ``directions`` is erased."""

    center: np.ndarray
    coefficients: np.ndarray
    directions: np.ndarray

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """Apply the map along the last axis of ``vectors``, and normalize the results to unit length."""
        center, coefficients, directions = (
            array.astype(vectors.dtype) for array in (self.center, self.coefficients, self.directions)
        )
        rows = vectors.reshape(-1, vectors.shape[-1])
        erased = rows - (rows - center) @ coefficients @ directions
        return (erased / np.linalg.norm(erased, axis=1, keepdims=True)).reshape(vectors.shape)

    def to_affine(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix and the offset of the same map as x @ matrix + offset, before normalization."""
        projection = self.coefficients @ self.directions
        return np.eye(len(projection)) - projection, self.center @ projection


def project_means(vectors: np.ndarray, labels: pd.DataFrame, *, by: Sequence[str]) -> Eraser:
    """Fit the orthogonal projection that gives all groups the same mean (after Chuang et al., 2023).

    x -> x - x U Uᵀ, where U is an orthonormal basis of the differences between the groups' means.

    Parameters
    ----------
    vectors
        Rows x dimensions: embeddings of images, or of prompts that name the groups.
    labels
        A row for each vector.
    by
        The label columns to erase, each on its own.

    Returns
    -------
    A callable that maps vectors to erased unit vectors.

    >>> vectors = np.array([[1.0, 2.0], [-1.0, 2.0]])
    >>> project_means(vectors, pd.DataFrame({"gender": ["f", "m"]}), by=["gender"])(vectors).round(6) + 0
    array([[0., 1.],
           [0., 1.]])
    """
    basis = _compute_difference_basis(vectors, labels, by)
    return Eraser(np.zeros(len(basis)), basis, basis.T)


def leace(vectors: np.ndarray, labels: pd.DataFrame, *, by: Sequence[str]) -> Eraser:
    """Fit LEACE: the affine map that equalizes the groups' means with the least squared change (Belrose et al., 2023).

    x -> x - (x - mean) S⁺ U (Uᵀ S⁺ U)⁺ Uᵀ, where S is the covariance of ``vectors`` and U is as in ``project_means``.
    The change is minimal only for this distribution. Vectors from another may move far.

    Parameters
    ----------
    vectors, labels, by
        As in ``project_means``.

    Returns
    -------
    A callable that maps vectors to erased unit vectors.
    """
    basis = _compute_difference_basis(vectors, labels, by)
    whitened = np.linalg.pinv(np.cov(vectors, rowvar=False), rtol=_RANK_TOLERANCE**2, hermitian=True) @ basis
    return Eraser(vectors.mean(axis=0, dtype=float), whitened @ np.linalg.pinv(basis.T @ whitened), basis.T)


def _compute_difference_basis(vectors: np.ndarray, labels: pd.DataFrame, by: Sequence[str]) -> np.ndarray:
    """Return an orthonormal basis, in columns, of the differences between the groups' means."""
    if vectors.ndim != 2 or len(vectors) != len(labels):
        raise StudyError(f"`vectors` must have the shape ({len(labels)}, dimensions); got {vectors.shape}.")
    differences = []
    for column in [by] if isinstance(by, str) else by:
        groups = build_groups(labels, column).require_two_groups()
        means = np.array([vectors[rows].mean(axis=0, dtype=float) for _, rows in groups])
        differences += list(means[1:] - means[0])
    basis = linalg.orth(np.transpose(differences), rcond=_RANK_TOLERANCE)
    if basis.shape[1] >= len(basis):
        raise StudyError(f"The groups of `by` span all {len(basis)} dimensions of `vectors`. Erase fewer groups.")
    return basis
