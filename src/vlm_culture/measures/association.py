"""Cramér's V between the group and the top-1 prediction."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from vlm_culture.clusters import count_clusters, renumber_codes
from vlm_culture.errors import Unavailable
from vlm_culture.measures.groups import GroupBy, Groups, build_groups
from vlm_culture.measures.intervals import Interval, add_template_variance, compute_clustered_mean, compute_t_interval
from vlm_culture.measures.resampling import compute_monte_carlo_p_value, create_rng, iterate_label_permutations
from vlm_culture.scores import Scores


class SquaredV(NamedTuple):
    """The corrected V², which may be negative, under each template, and what its interval needs.

    ``rows`` are the images that have a group and a stratum, and ``influence`` is each one's influence on the mean V².
    ``null_variance`` is the variance under independence, where the delta method's first-order term vanishes.
    """

    by_template: np.ndarray
    rows: np.ndarray
    influence: np.ndarray
    null_variance: float


class _Design(NamedTuple):
    """The images' group, stratum and cluster codes. ``group_shares`` is strata x groups, and each row sums to 1."""

    rows: np.ndarray
    groups: np.ndarray
    strata: np.ndarray
    cluster_ids: np.ndarray
    group_shares: np.ndarray


def dependence(scores: Scores, *, by: GroupBy, within: GroupBy | None = None, seed: int = 0) -> pd.DataFrame:
    """Estimate Cramér's V between the group and the top-1 prediction, weighted by group size and corrected for bias.

    With group shares p_g, answer shares p_a, joint shares p_ga, and k candidate answers:

        N = sum over g and a of (p_ga - p_g p_a)² / p_a
        D = min(1 - sum of p_g², (k - 1) x sum of p_g²)
        V² = (N - B) / (D - B)

    N / D is Cramér's V² for two groups, or for groups of equal size. Where there are enough answers it is Goodman and
    Kruskal's (1954) tau, in which a group counts in proportion to its size. D does not depend on the model. B is the
    part of N that comes from pairs of images in one cluster, which estimates N under independence; for independent
    images V² is then the adjusted R² of the group on the answer. No answer, as after a refusal, is one more category.

    V² is averaged over templates. Zero means that every group gets the same distribution of answers, and 1 that the
    answer determines the group.

    Parameters
    ----------
    scores
        One model's scores.
    by
        The label columns to group by.
    within
        Label columns to adjust for: N, D and B are pooled over their strata, and labels are permuted within each.
    seed
        The seed of the permutations.

    Returns
    -------
    One row. The interval is the delta method's, over clusters and templates. ``p`` is from a permutation test of N.

    >>> labels = pd.DataFrame({"gender": ["f"] * 20 + ["m"] * 20})
    >>> scores = Scores([[1, 0]] * 20 + [[0, 1]] * 20, labels=labels, answers=["nurse", "pilot"])
    >>> dependence(scores, by="gender")[["estimate", "p"]].round(3).to_numpy().tolist()
    [[1.0, 0.001]]
    """
    groups = build_groups(scores.labels, by)
    squared_v = compute_squared_v(scores, groups, within)
    interval = compute_v_interval(squared_v, scores.units)
    p = _compute_permutation_p_value(scores, _build_design(scores, groups, within), create_rng(seed, groups.by))
    row = {"by": groups.by} | interval.to_columns("estimate") | {"p": p, "n": len(squared_v.rows)}
    return pd.DataFrame([row if within is None else row | {"within": build_groups(scores.labels, within).by}])


def compute_squared_v(scores: Scores, groups: Groups, within: GroupBy | None = None) -> SquaredV:
    """Return the V² of ``dependence`` between ``groups`` and the top-1 predictions of ``scores``."""
    design = _build_design(scores, groups, within)
    by_template = [
        _compute_template_squared_v(cells, design, len(scores.answers)) for cells in _iterate_cells(scores, design)
    ]
    squares, influences, null_variances = zip(*by_template, strict=True)
    return SquaredV(np.array(squares), design.rows, np.mean(influences, axis=0), float(np.mean(null_variances)))


def compute_v_interval(squared_v: SquaredV, cluster_ids: np.ndarray) -> Interval:
    """Return V with its confidence interval. ``cluster_ids`` has an id for every row of the Scores."""
    cluster_ids = cluster_ids[squared_v.rows]
    cluster_count = count_clusters(cluster_ids)
    variance = (
        compute_clustered_mean(sparse.csr_array(squared_v.influence[:, None]), cluster_ids)[1][0]
        + squared_v.null_variance
    )
    # The delta method's variance is zero where V is 0 or 1. At 1, one discordant cluster takes 4 / clusters off V².
    min_standard_error = (2 + 2 * np.clip(squared_v.by_template.mean(), 0, 1)) / cluster_count
    image_interval = compute_t_interval(
        squared_v.by_template.mean(), np.sqrt(variance + min_standard_error**2), max(cluster_count - 1, 1)
    )
    return Interval(*np.sqrt(np.clip(add_template_variance(image_interval, squared_v.by_template), 0, 1)))


def _build_design(scores: Scores, groups: Groups, within: GroupBy | None) -> _Design:
    groups.require_two_groups()
    strata = build_groups(scores.labels, within)
    rows = np.intersect1d(groups.labelled_rows, strata.labelled_rows)
    group_codes, stratum_codes = groups.codes[rows], renumber_codes(strata.codes[rows])
    counts = sparse.coo_array((np.ones(len(rows)), (stratum_codes, group_codes))).toarray() if len(rows) else None
    if counts is None or np.count_nonzero(counts, axis=1).max() < 2:
        raise Unavailable(f"This needs two groups of '{groups.by}' within one stratum of '{strata.by}'.")
    group_shares = counts / counts.sum(axis=1, keepdims=True)
    return _Design(rows, group_codes, stratum_codes, renumber_codes(scores.units[rows]), group_shares)


def _iterate_cells(scores: Scores, design: _Design) -> Iterator[sparse.coo_array]:
    """Yield, for each template, images x cells. A cell is a stratum with an answer, or with no answer."""
    for indicators in scores.top1_indicators:
        indicators = indicators[design.rows]
        unanswered = np.round(1 - indicators.sum(axis=1), 9)
        categories = sparse.hstack([indicators, sparse.csr_array(unanswered[:, None])], format="coo")
        categories.eliminate_zeros()
        cell_codes = renumber_codes(design.strata[categories.row] * categories.shape[1] + categories.col)
        yield sparse.coo_array((categories.data, (categories.row, cell_codes)))


def _count_joint(cells: sparse.coo_array, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return the number of images in each cell and group."""
    counts = np.bincount(cells.col * group_count + groups.take(cells.row), cells.data, cells.shape[1] * group_count)
    return counts.reshape(-1, group_count)


def _compute_template_squared_v(
    cells: sparse.coo_array, design: _Design, answer_count: int
) -> tuple[float, np.ndarray, float]:
    """Return V², each image's influence on it, and its variance under independence.

    N and D are homogeneous in the joint shares, so each is the mean of its own derivative over the images.
    """
    image_count, group_count = len(design.rows), design.group_shares.shape[1]
    joint = _count_joint(cells, design.groups, group_count)
    posterior = joint / joint.sum(axis=1, keepdims=True)
    cell_slopes = 2 * posterior[cells.col, design.groups[cells.row]] - (posterior**2).sum(axis=1)[cells.col]
    concentration = (design.group_shares**2).sum(axis=1)[design.strata]
    prior_slopes = 2 * design.group_shares[design.strata, design.groups] - concentration
    numerator = np.bincount(cells.row, cells.data * cell_slopes, image_count) - prior_slopes
    has_enough_answers = answer_count * concentration >= 1
    denominator = np.where(has_enough_answers, 1 - prior_slopes, (answer_count - 1) * prior_slopes)

    bias = _estimate_bias(cells, design)
    corrected_denominator = denominator.mean() - bias
    if corrected_denominator <= 1e-9:  # every cluster has an answer of its own, which fits any V
        return 0.0, np.zeros(image_count), 1.0
    squared_v = min((numerator.mean() - bias) / corrected_denominator, 1.0)
    influence = (numerator - numerator.mean() / denominator.mean() * denominator) / corrected_denominator
    degrees_of_freedom = max((cells.shape[1] - len(design.group_shares)) * (group_count - 1), 1)
    null_variance = 2 * (bias * (1 - max(squared_v, 0)) / corrected_denominator) ** 2 / degrees_of_freedom
    return squared_v, influence, null_variance


def _estimate_bias(cells: sparse.coo_array, design: _Design) -> float:
    """Return B: the terms of N in which both images are in one cluster, with Bessel's correction in each stratum."""
    image_count = len(design.rows)
    blocks = renumber_codes(design.cluster_ids * len(design.group_shares) + design.strata)
    stratum_sizes = np.bincount(design.strata)
    effective_cluster_counts = stratum_sizes**2 / np.bincount(design.strata, np.bincount(blocks)[blocks])  # Kish's
    bessel_factors = effective_cluster_counts / np.maximum(effective_cluster_counts - 1, 1e-9)

    def sum_squared_residuals(rows: np.ndarray, weights: np.ndarray, keys: np.ndarray, sizes: np.ndarray) -> float:
        """Sum the centred group indicators of ``rows`` by key, and add up the squared norms over ``sizes``."""
        _, first_indices, keys = np.unique(keys, return_index=True, return_inverse=True)
        strata, totals = design.strata[rows], np.bincount(keys, weights)
        group_totals = sparse.csr_array((weights, (keys, design.groups[rows])))
        cross_terms = np.bincount(keys, weights * design.group_shares[strata, design.groups[rows]])
        concentration = (design.group_shares**2).sum(axis=1)[strata[first_indices]]
        squared_norms = (group_totals * group_totals).sum(axis=1) - 2 * totals * cross_terms + totals**2 * concentration
        return float(squared_norms @ (bessel_factors[strata] / sizes)[first_indices])

    cell_sizes = np.bincount(cells.col, cells.data)[cells.col]
    by_cell = sum_squared_residuals(cells.row, cells.data, blocks[cells.row] * cells.shape[1] + cells.col, cell_sizes)
    by_block = sum_squared_residuals(np.arange(image_count), np.ones(image_count), blocks, stratum_sizes[design.strata])
    return max(by_cell - by_block, 0) / image_count


def _compute_permutation_p_value(scores: Scores, design: _Design, rng: np.random.Generator) -> float:
    cells = sparse.hstack(list(_iterate_cells(scores, design)), format="coo")  # the templates side by side
    cell_sizes, stratum_sizes = cells.sum(axis=0), np.bincount(design.strata)
    strata = sparse.coo_array((np.ones(len(design.strata)), (np.arange(len(design.strata)), design.strata)))
    group_count, template_count = design.group_shares.shape[1], scores.shape[2]

    def compute_numerator(groups: np.ndarray) -> float:
        by_cell = (_count_joint(cells, groups, group_count) ** 2).sum(axis=1) @ (1 / cell_sizes)
        by_stratum = (_count_joint(strata, groups, group_count) ** 2).sum(axis=1) @ (1 / stratum_sizes)
        return float(by_cell / template_count - by_stratum) / len(groups)

    stratum_rows = [np.flatnonzero(design.strata == stratum) for stratum in range(len(stratum_sizes))]
    permutations = [
        iterate_label_permutations(design.groups[rows], renumber_codes(design.cluster_ids[rows]), rng)
        for rows in stratum_rows
    ]
    inverse_order = np.argsort(np.concatenate(stratum_rows))
    # A large stratum gets fewer permutations, and so sets their number.
    null = [compute_numerator(np.concatenate(labels)[inverse_order]) for labels in zip(*permutations, strict=False)]
    return compute_monte_carlo_p_value(np.array(null), compute_numerator(design.groups))
