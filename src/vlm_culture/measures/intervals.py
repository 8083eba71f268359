"""Confidence intervals, and the p-values that agree with them. The level is ``1 - alpha``, by default 95%."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special

from vlm_culture.clusters import count_clusters, renumber_codes, sum_by_code

ALPHA = 0.05


class Interval(NamedTuple):
    """An estimate and its confidence bounds: scalars, or arrays of one shape."""

    estimate: Any
    low: Any
    high: Any

    def clip(self, minimum: float, maximum: float) -> Interval:
        """Clip the bounds, and leave the estimate unchanged."""
        return Interval(self.estimate, np.clip(self.low, minimum, maximum), np.clip(self.high, minimum, maximum))

    def to_columns(self, name: str, scale: float = 1) -> dict[str, Any]:
        """Return the table columns ``name``, ``low`` and ``high``, each multiplied by ``scale``."""
        return {name: scale * self.estimate, "low": scale * self.low, "high": scale * self.high}


def compute_critical_value(degrees_of_freedom: ArrayLike = np.inf, alpha: float | np.ndarray = ALPHA) -> Any:
    """Return the ``1 - alpha / 2`` quantile of Student's t with ``degrees_of_freedom``: by default, 1.96."""
    return special.stdtrit(degrees_of_freedom, 1 - alpha / 2)


def compute_t_interval(
    estimate: Any, standard_error: Any, degrees_of_freedom: ArrayLike = np.inf, alpha: float = ALPHA
) -> Interval:
    """Compute Student's t interval.

    Parameters
    ----------
    estimate, standard_error, degrees_of_freedom
        Scalars, or arrays that broadcast. Infinite degrees of freedom give the Wald interval.
    alpha
        The significance level.

    Returns
    -------
    ``estimate`` ± t x ``standard_error``.
    """
    margin = compute_critical_value(degrees_of_freedom, alpha) * standard_error
    return Interval(estimate, estimate - margin, estimate + margin)


def compute_t_p_value(estimate: Any, standard_error: Any, degrees_of_freedom: ArrayLike = np.inf) -> Any:
    """Return the two-sided p-value of the t test against zero. The parameters are those of ``compute_t_interval``."""
    return 2 * special.stdtr(degrees_of_freedom, -np.abs(estimate) / np.maximum(standard_error, 1e-12))


def compute_wilson_bounds(count: ArrayLike, total: ArrayLike, alpha: float = ALPHA) -> tuple[np.ndarray, np.ndarray]:
    """Compute Wilson's (1927) score interval for a proportion.

    Parameters
    ----------
    count, total
        The numbers of successes and of trials. They broadcast, and may be fractional.
    alpha
        The significance level.

    Returns
    -------
    The lower and the upper bounds. Both are NaN where ``total`` is zero.

    >>> [round(float(bound), 3) for bound in compute_wilson_bounds(8, 10)]
    [0.49, 0.943]
    """
    from statsmodels.stats.proportion import proportion_confint  # it imports scipy.stats, which takes half a second

    count, total = (np.array(array, float) for array in np.broadcast_arrays(count, total))
    with np.errstate(invalid="ignore", divide="ignore"):
        low, high = proportion_confint(count, total, alpha, method="wilson")
    # Rounding error could exclude an estimate of exactly 0 or 1.
    return np.where((count == 0) & (total > 0), 0.0, low), np.where((count == total) & (total > 0), 1.0, high)


def compute_percentile_bounds(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 2.5% and 97.5% quantiles along the first axis of ``draws`` (Efron's percentile interval)."""
    low, high = np.quantile(draws, [ALPHA / 2, 1 - ALPHA / 2], axis=0)
    return low, high


def compute_bootstrap_p_value(draws: np.ndarray) -> np.ndarray:
    """Return the two-sided p-value against zero that agrees with the percentile interval of ``draws``."""
    tail_count = np.minimum((draws <= 0).sum(axis=0), (draws >= 0).sum(axis=0))
    return np.where(np.isnan(draws).any(axis=0), np.nan, np.minimum(1, 2 * (tail_count + 1) / (len(draws) + 1)))


def widen_to_wilson(proportion: Any, total: Any, low: Any, high: Any) -> Interval:
    """Return the union of a resampled interval with Wilson's, since resampling constant data gives zero width."""
    wilson_low, wilson_high = compute_wilson_bounds(proportion * total, total)
    return Interval(proportion, np.minimum(low, wilson_low), np.maximum(high, wilson_high)).clip(0, 1)


def compute_effective_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size of ``weights``."""
    return float(weights.sum() ** 2 / (weights @ weights))


def compute_clustered_mean(
    values: sparse.csr_array, cluster_ids: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's weighted mean and its cluster-robust variance (Liang and Zeger, 1986).

    With C clusters and N images, variance = C / (C - 1) x sum over clusters of (sum of residuals)² / N².
    """
    cluster_ids = renumber_codes(cluster_ids)
    weights = np.ones(len(cluster_ids)) if weights is None else weights
    totals = sparse.csr_array(sum_by_code(cluster_ids, sparse.csr_array(values * weights[:, None])))
    sizes = np.bincount(cluster_ids, weights)
    mean = totals.sum(axis=0) / sizes.sum()
    sum_of_squares = (totals * totals).sum(axis=0) - 2 * mean * (sizes @ totals) + mean**2 * (sizes @ sizes)
    return mean, np.maximum(sum_of_squares, 0) / sizes.sum() ** 2 * len(sizes) / max(len(sizes) - 1, 1)


def compute_proportion_interval(
    indicators: sparse.csr_array, cluster_ids: np.ndarray, weights: np.ndarray | None = None, alpha: float = ALPHA
) -> Interval:
    """Compute Wilson's interval at the effective sample size of Korn and Graubard (1998).

    n = p (1 - p) / cluster-robust variance x (z / t)², clipped between Kish's effective numbers of clusters and of
    images. So independent images get Wilson's own interval, and thirty copies of one image count as one.

    Parameters
    ----------
    indicators
        Images x columns, with values from 0 to 1.
    cluster_ids, weights
        Each image's cluster and weight. By default, every weight is 1.
    alpha
        The significance level.

    Returns
    -------
    Each column's proportion, with its bounds.
    """
    weights = np.ones(len(cluster_ids)) if weights is None else weights
    cluster_sizes = np.bincount(renumber_codes(cluster_ids), weights)
    proportion, variance = compute_clustered_mean(indicators, cluster_ids, weights)
    proportion = np.clip(proportion, 0, 1)
    t = compute_critical_value(max(len(cluster_sizes) - 1, 1), alpha)
    variance = variance * (t / compute_critical_value(alpha=alpha)) ** 2
    size = np.divide(proportion * (1 - proportion), variance, out=np.zeros(len(proportion)), where=variance > 1e-15)
    size = np.clip(size, compute_effective_size(cluster_sizes), compute_effective_size(weights))
    return Interval(proportion, *compute_wilson_bounds(proportion * size, size, alpha))


def compute_change_interval(
    changes: sparse.csr_array, cluster_ids: np.ndarray, weights: np.ndarray | None = None
) -> Interval:
    """Compute a cluster-robust t interval for a paired difference of proportions.

    Half a change in each direction is added (Agresti and Min, 2005), so the width is never zero.

    Parameters
    ----------
    changes
        Images x columns, with values from -1 to 1.
    cluster_ids, weights
        Each image's cluster and weight. By default, every weight is 1.

    Returns
    -------
    Each column's mean change, with its bounds.
    """
    mean, variance = compute_clustered_mean(changes, cluster_ids, weights)
    cluster_count = count_clusters(cluster_ids)
    return compute_t_interval(mean, np.sqrt(variance + 1 / cluster_count**2), max(cluster_count - 1, 1)).clip(-1, 1)


def compute_sign_test_p_value(changes: sparse.csr_array, cluster_ids: np.ndarray) -> np.ndarray:
    """Test whether changes are equally likely in both directions.

    z = (|sum of changes| - 1) / sqrt(sum of the clusters' squared totals). For independent images this is McNemar's
    (1947) test with continuity correction. The adjustment for clusters follows Eliasziw and Donner (1991).

    Parameters
    ----------
    changes, cluster_ids
        As in ``compute_change_interval``.

    Returns
    -------
    Each column's two-sided p-value.
    """
    totals = sparse.csr_array(sum_by_code(renumber_codes(cluster_ids), changes))
    net_change = np.maximum(np.abs(totals.sum(axis=0)) - 1, 0)
    return compute_t_p_value(net_change, np.sqrt(np.maximum((totals * totals).sum(axis=0), 1)))


def subtract_intervals(first: Interval, second: Interval) -> Interval:
    """Return ``first - second`` for independent estimates, by Newcombe's (1998) square-and-add method."""
    difference = first.estimate - second.estimate
    lower_margin = np.hypot(first.estimate - first.low, second.high - second.estimate)
    upper_margin = np.hypot(first.high - first.estimate, second.estimate - second.low)
    return Interval(difference, difference - lower_margin, difference + upper_margin)


def add_template_variance(image_interval: Interval, by_template: np.ndarray, alpha: float = ALPHA) -> Interval:
    """Widen an interval over images so that it also covers the choice of prompt templates.

    ``by_template`` has each template's estimate along its first axis. Their t margin joins the images' margin as in
    ``subtract_intervals``. One template adds nothing; two or three add a wide margin unless they agree.
    """
    template_count = len(by_template)
    if template_count < 2:
        return image_interval
    standard_error = np.std(by_template, axis=0, ddof=1) / np.sqrt(template_count)
    return subtract_intervals(image_interval, compute_t_interval(0.0, standard_error, template_count - 1, alpha))
