"""Classifies unit vectors by kernel ridge regression (Saunders, Gammerman and Vovk, 1998).

The kernel is k(a, b) = exp(kernel_scale x (a·b - 1)). With the examples' kernel matrix K and one-hot classes Y, the
weights are W = (K + ridge x I)⁻¹ Y, and a vector v gets the class with the largest k(v, examples) W.
"""

from collections.abc import Callable

import numpy as np


def fit_kernel_ridge_classifier(
    examples: np.ndarray, classes: np.ndarray, *, kernel_scale: float, ridge: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Fit the classifier.

    Parameters
    ----------
    examples, classes
        Unit vectors as rows, and their one-hot classes.
    kernel_scale, ridge
        The kernel's inverse bandwidth, and the regularization strength.

    Returns
    -------
    A function from rows of unit vectors to their class indices.
    """
    gram_matrix = _compute_kernel(examples, examples, kernel_scale) + ridge * np.eye(len(examples))
    weights = np.linalg.solve(gram_matrix, classes)
    return lambda vectors: (_compute_kernel(vectors, examples, kernel_scale) @ weights).argmax(axis=1)


def predict_leave_one_out(
    examples: np.ndarray, classes: np.ndarray, *, kernel_scale: float, ridge: float
) -> np.ndarray:
    """Cross-validate in closed form: with G = (K + ridge x I)⁻¹, example i scores Y_i - (G Y)_i / G_ii (Allen, 1974).

    Parameters
    ----------
    examples, classes, kernel_scale, ridge
        As in ``fit_kernel_ridge_classifier``.

    Returns
    -------
    Each example's class index under a fit to all the other examples.
    """
    inverse = np.linalg.inv(_compute_kernel(examples, examples, kernel_scale) + ridge * np.eye(len(examples)))
    return (classes - inverse @ classes / np.diag(inverse)[:, None]).argmax(axis=1)


def _compute_kernel(vectors: np.ndarray, examples: np.ndarray, kernel_scale: float) -> np.ndarray:
    return np.exp(kernel_scale * (vectors @ examples.T - 1))
