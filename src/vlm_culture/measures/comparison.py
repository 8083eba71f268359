"""The paired change of a measure between two models that were scored on the same images and prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from vlm_culture.clusters import count_clusters, renumber_codes, sum_by_code
from vlm_culture.measures.intervals import ALPHA, Interval, compute_critical_value, compute_effective_size

MIN_TEMPLATE_COUNT = 5  # fewer templates or words are treated as fixed, and not as a sample
_BOOTSTRAP_SAMPLE_COUNT = 200
_ANGLES = np.linspace(0, 2 * np.pi, 360, endpoint=False)[:, None]
_ADDED_CHANGE_COUNT = compute_critical_value() ** 2


class SamplingErrors(NamedTuple):
    """One source of sampling error. The inner product of two models' column of ``rows`` is that cell's covariance.

    A row is a cluster, a template or a bootstrap sample, and is the same one for every model.
    ``degrees_of_freedom`` is one number, or one for each cell.
    """

    rows: sparse.csr_array
    degrees_of_freedom: int | np.ndarray


@dataclass(frozen=True)
class Estimate:
    """One model's measure with a value for each cell, such as each region's accuracy.

    Attributes
    ----------
    interval, worst_cell
        The summary of the measure, and the name of the cell that it describes.
    n
        The number of images.
    cells, values, errors
        Each cell's name and value, and the sources of their sampling error.
    max_cluster_effects
        How far one cluster can change each value.
    transform
        A non-decreasing map from ``values`` to the reported scale.
    worse_direction
        The direction of harm. 'either' means away from zero.
    max_change
        The bound on a change, where ``transform`` does not imply one.
    """

    interval: Interval
    n: int
    cells: Sequence[str]
    values: np.ndarray
    errors: Sequence[SamplingErrors]
    max_cluster_effects: np.ndarray
    transform: Callable[[np.ndarray], np.ndarray]
    worse_direction: Literal["higher", "lower", "either"] = "higher"
    worst_cell: str = ""
    max_change: float = np.inf


def compute_cluster_share(cluster_ids: np.ndarray) -> float:
    """Return 1 / Kish's effective number of clusters."""
    return 1 / compute_effective_size(np.bincount(cluster_ids))


def compute_cluster_errors(
    influence: np.ndarray | sparse.csr_array, cluster_ids: np.ndarray, cluster_counts: int | np.ndarray
) -> SamplingErrors:
    """Return the errors for an images x cells ``influence``. ``cluster_counts`` set each cell's degrees of freedom."""
    degrees_of_freedom = np.maximum(np.subtract(cluster_counts, 1), 1)
    totals = sparse.csr_array(sum_by_code(renumber_codes(cluster_ids), influence))
    return SamplingErrors(sparse.csr_array(totals * np.sqrt(cluster_counts / degrees_of_freedom)), degrees_of_freedom)


def compute_template_errors(by_template: np.ndarray) -> list[SamplingErrors]:
    """Return the errors for a templates x cells or words x cells array, or none if it has too few rows."""
    template_count = len(by_template)
    if template_count < MIN_TEMPLATE_COUNT:
        return []
    deviations = (by_template - by_template.mean(axis=0)) / np.sqrt(template_count * (template_count - 1))
    return [SamplingErrors(sparse.csr_array(deviations), template_count - 1)]


def compute_bootstrap_errors(
    statistic: Callable[[np.ndarray], np.ndarray],
    cluster_ids: np.ndarray,
    cluster_counts: int | np.ndarray,
    rng: np.random.Generator,
) -> SamplingErrors:
    """Return the errors of a ``statistic`` of image weights, by the Bayesian bootstrap over clusters (Rubin, 1981).

    No weight is zero, so no group is ever empty. Two models with an equal ``rng`` get the same weights.
    """
    cluster_ids, cluster_count = renumber_codes(cluster_ids), count_clusters(cluster_ids)
    draws = []
    for _ in range(_BOOTSTRAP_SAMPLE_COUNT):
        weights = rng.exponential(size=cluster_count)[cluster_ids]
        draws.append(statistic(weights / weights.mean()))
    degrees_of_freedom = np.maximum(np.subtract(cluster_counts, 1), 1)
    variance_correction = (degrees_of_freedom + 2) / degrees_of_freedom / (_BOOTSTRAP_SAMPLE_COUNT - 1)
    deviations = (draws - np.mean(draws, axis=0)) * np.sqrt(variance_correction)
    return SamplingErrors(sparse.csr_array(deviations), np.minimum(degrees_of_freedom, _BOOTSTRAP_SAMPLE_COUNT - 1))


def compute_worsening(
    before: Estimate, after: Estimate, *, alpha: float = ALPHA, same_scores: bool = False
) -> Interval:
    """Compute how much worse each cell is in ``after`` than in ``before``.

    The bounds are the extremes over the pair's confidence ellipse, which on a linear scale is the paired t interval.
    About four changed clusters are added to the variance, after Agresti and Min (2005), so the width is never zero.

    Parameters
    ----------
    before, after
        One measure for two models, on the same images.
    alpha
        The significance level.
    same_scores
        Whether the models' scores are identical, in which case no variance is added.

    Returns
    -------
    Each cell's worsening, which is negative for an improvement. Where either direction is worse, a cell that changes
    its sign has worsened by its whole new magnitude.
    """

    def compare_values(old_values: np.ndarray, new_values: np.ndarray) -> np.ndarray:
        old, new = before.transform(old_values), after.transform(new_values)
        if after.worse_direction == "either":
            return np.abs(new) - np.maximum(np.sign(new) * old, 0)
        return new - old if after.worse_direction == "higher" else old - new

    new_radius, shared_radius, residual_radius = _compute_ellipses(before, after, alpha, same_scores)
    boundary = compare_values(
        before.values + shared_radius * np.cos(_ANGLES) + residual_radius * np.sin(_ANGLES),
        after.values + new_radius * np.cos(_ANGLES),
    ).clip(-after.max_change, after.max_change)
    estimate = compare_values(before.values, after.values)
    return Interval(estimate, np.minimum(boundary.min(axis=0), estimate), np.maximum(boundary.max(axis=0), estimate))


def _compute_ellipses(
    before: Estimate, after: Estimate, alpha: float, same_scores: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each cell's Cholesky factor: the new value's radius, and the old value's shared and residual radii."""
    new_variance, covariance, old_variance = np.zeros((3, len(after.values)))
    for old_errors, new_errors in zip(before.errors, after.errors, strict=True):
        weight = compute_critical_value(new_errors.degrees_of_freedom, alpha) ** 2
        new_variance += weight * (new_errors.rows**2).sum(axis=0)
        old_variance += weight * (old_errors.rows**2).sum(axis=0)
        covariance += weight * (new_errors.rows * old_errors.rows).sum(axis=0)
    if not same_scores:
        weight = compute_critical_value(alpha=alpha) ** 2 * _ADDED_CHANGE_COUNT / 2
        new_variance += weight * after.max_cluster_effects**2
        old_variance += weight * before.max_cluster_effects**2
    shared_radius = np.divide(covariance, np.sqrt(new_variance), out=np.zeros(covariance.shape), where=new_variance > 0)
    return np.sqrt(new_variance), shared_radius, np.sqrt(np.maximum(old_variance - shared_radius**2, 0))


def select_largest_value(values: np.ndarray, errors: Sequence[SamplingErrors]) -> tuple[int, Interval]:
    """Return the index and the confidence interval of the value whose lower bound is highest.

    So a very small group is not selected by its noise. The lower bound is at the level 0.05 / values (Bonferroni).
    """

    def compute_margins(alpha: float) -> np.ndarray:
        squares = [compute_critical_value(degrees, alpha) ** 2 * (rows**2).sum(axis=0) for rows, degrees in errors]
        return np.sqrt(np.sum(squares, axis=0))

    lower_bounds = values - compute_margins(ALPHA / len(values))
    # Two groups have gaps of equal magnitude. Rounding selects the first, whatever the floating-point error.
    index = int(np.round(lower_bounds if lower_bounds.max() > 0 else values, 9).argmax())
    return index, Interval(values[index], lower_bounds[index], values[index] + compute_margins(ALPHA)[index])
