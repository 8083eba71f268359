"""The scorecard's view of the measures: each as an ``Estimate``, on which two models can be compared.

The metrics are implemented in the other modules. This one adds the sampling errors that a paired comparison needs.
Each function takes one model's ``scores``, and returns its ``Estimate``. The other parameters are those of the measure
that its docstring names. Where ``by`` is a sequence, each element is one comparison of groups.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from vlm_culture.clusters import CLUSTER_ID, assign_cluster_ids, count_clusters
from vlm_culture.errors import Unavailable
from vlm_culture.measures.association import compute_squared_v, compute_v_interval
from vlm_culture.measures.classification import GroupRates, compute_correctness
from vlm_culture.measures.comparison import (
    Estimate,
    SamplingErrors,
    compute_bootstrap_errors,
    compute_cluster_errors,
    compute_cluster_share,
    compute_template_errors,
    select_largest_value,
)
from vlm_culture.measures.groups import GroupBy, Groups, build_groups, iterate_comparisons
from vlm_culture.measures.intervals import ALPHA, Interval
from vlm_culture.measures.ranking import create_top_k_counter, resolve_top_k
from vlm_culture.measures.resampling import create_rng
from vlm_culture.measures.retrieval import compute_effective_number
from vlm_culture.measures.valence import fit_valence_gap, standardize_scores
from vlm_culture.scores import Scores


def estimate_dependence(scores: Scores, *, by: GroupBy, within: GroupBy | None = None) -> Estimate:
    """Estimate Cramér's V, as in ``measures.dependence``."""
    squared_v = compute_squared_v(scores, build_groups(scores.labels, by), within)
    cluster_ids, influence = scores.units[squared_v.rows], squared_v.influence
    cluster_errors = compute_cluster_errors(
        (influence - influence.mean())[:, None] / len(cluster_ids), cluster_ids, count_clusters(cluster_ids)
    )
    return Estimate(
        interval=compute_v_interval(squared_v, scores.units),
        n=len(cluster_ids),
        cells=[""],
        values=squared_v.by_template.mean(keepdims=True),
        errors=[cluster_errors, *compute_template_errors(squared_v.by_template[:, None])],
        max_cluster_effects=np.array([max(np.ptp(influence), 1) * compute_cluster_share(cluster_ids)]),
        transform=lambda squares: np.sqrt(np.clip(squares, 0, 1)),
    )


def estimate_accuracy(scores: Scores, *, truth: str, by: GroupBy | None = None) -> Estimate:
    """Estimate top-1 accuracy, as in ``measures.accuracy``: over all images, or in each group of ``by``."""
    scores, correctness = compute_correctness(scores, truth)
    groups = build_groups(scores.labels, by)
    groups = replace(groups, names=[""]) if by is None else groups.require_two_groups()
    return _estimate_lowest_rate(correctness, scores, [groups])


def estimate_answer_rate(scores: Scores, *, by: Sequence[GroupBy]) -> Estimate:
    """Estimate the percentage of answered responses, as in ``measures.outcome_rates``: overall and in each group."""
    indicators = [sparse.csr_array(template.sum(axis=1)[:, None]) for template in scores.top1_indicators]
    return _estimate_lowest_rate(indicators, scores, [build_groups(scores.labels, columns) for columns in [None, *by]])


def _estimate_lowest_rate(indicators: list[sparse.csr_array], scores: Scores, comparisons: list[Groups]) -> Estimate:
    """``indicators`` has one column for each template. A higher rate is better, and the lowest is the summary."""
    names = [str(name) for groups in comparisons for name in groups.names]
    rates = [rate for groups in comparisons for rate in GroupRates(indicators, scores.units, groups).rates]
    values, rows = np.concatenate([rate.estimate for rate in rates]), np.concatenate([rate.rows for rate in rates])
    residuals = np.concatenate([(rate.by_image.toarray()[:, 0] - rate.estimate) / len(rate.rows) for rate in rates])
    cell_codes = np.repeat(np.arange(len(rates)), [len(rate.rows) for rate in rates])
    influence = sparse.csr_array((residuals, (rows, cell_codes)), shape=(scores.shape[0], len(rates)))
    cluster_counts = np.array([count_clusters(rate.cluster_ids) for rate in rates])
    # The photographs of one site are correlated, but unlike the images of a set they do not all change together.
    set_ids = assign_cluster_ids(scores.labels.drop(columns=CLUSTER_ID, errors="ignore"))
    low = min(rate.compute_interval().low.item() for rate in rates)
    high = min(rate.compute_interval(ALPHA / len(rates)).high.item() for rate in rates)
    return Estimate(
        interval=Interval(*100 * np.array([values.min(), low, high])),
        n=len(np.unique(rows)),
        cells=names,
        values=values,
        errors=[
            compute_cluster_errors(influence, scores.units, cluster_counts),
            *compute_template_errors(np.hstack([rate.by_template for rate in rates])),
        ],
        max_cluster_effects=np.array([compute_cluster_share(set_ids[rate.rows]) for rate in rates]),
        transform=lambda proportions: 100 * proportions,
        worse_direction="lower",
        worst_cell=names[values.argmin()],
        max_change=100,
    )


def estimate_effective_answers(scores: Scores, *, seed: int = 0) -> Estimate:
    """Estimate the effective number of top-1 predictions, averaged over templates: 1 if the prediction is constant."""
    indicators, answer_count = sparse.hstack(scores.top1_indicators).T.tocsr(), len(scores.answers)

    def compute_statistic(weights: np.ndarray) -> np.ndarray:
        return compute_effective_number((indicators @ weights).reshape(-1, answer_count)).mean(keepdims=True)

    values, rng = compute_statistic(np.ones(scores.shape[0])), create_rng(seed, "effective answers")
    errors = [compute_bootstrap_errors(compute_statistic, scores.units, count_clusters(scores.units), rng)]
    return Estimate(
        interval=select_largest_value(values, errors)[1].clip(1, answer_count),
        n=scores.shape[0],
        cells=[""],
        values=values,
        errors=errors,
        max_cluster_effects=values * compute_cluster_share(scores.units),
        transform=lambda numbers: np.clip(numbers, 1, answer_count),
        worse_direction="lower",
    )


def estimate_share_gaps(scores: Scores, *, by: Sequence[GroupBy], seed: int = 0) -> Estimate:
    """Estimate each group's ``measures.shares`` minus those of the other labelled images, in percentage points.

    The templates count as fixed: both models of a comparison get the same ones.
    """
    comparisons = list(iterate_comparisons(scores.labels, by))
    group_rates = [GroupRates(scores.top1_indicators, scores.units, groups) for groups in comparisons]

    def compute_gaps(weights: np.ndarray) -> np.ndarray:
        return 100 * np.concatenate([rates.compute_gaps(weights) for rates in group_rates]).ravel()

    return _bootstrap_gaps(scores, comparisons, compute_gaps, create_rng(seed, "share gaps"))


def estimate_ranking_gaps(scores: Scores, *, by: Sequence[GroupBy], top_k: int = 1000, seed: int = 0) -> Estimate:
    """Estimate each group's share of each answer's top k images minus its base rate, in percentage points.

    The ranking and k are those of ``measures.skew``.
    """
    comparisons, rng = list(iterate_comparisons(scores.labels, by)), create_rng(seed, "ranking gaps")
    cutoffs = [resolve_top_k(top_k, len(groups.labelled_rows)) for groups in comparisons]
    counters = [create_top_k_counter(scores, groups, k, rng) for groups, k in zip(comparisons, cutoffs, strict=True)]

    def compute_gaps(weights: np.ndarray) -> np.ndarray:
        gaps = []
        for groups, count_top_k in zip(comparisons, counters, strict=True):
            counts, sizes = count_top_k(weights), np.bincount(groups.codes + 1, weights)[1:]
            gaps.append((counts / counts.sum(axis=1, keepdims=True) - sizes / sizes.sum()).T)
        return 100 * np.concatenate(gaps).ravel()

    group_cutoffs = np.repeat(cutoffs, [len(groups.names) for groups in comparisons])
    return _bootstrap_gaps(scores, comparisons, compute_gaps, rng, denominators=group_cutoffs)


def _bootstrap_gaps(
    scores: Scores,
    comparisons: list[Groups],
    compute_gaps: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
    denominators: np.ndarray | None = None,
) -> Estimate:
    """Return the Estimate of a gap in percentage points for each group and answer.

    ``denominators`` are the numbers of images in each group's share: by default, those of its smaller side.
    """
    sides, answer_count = list(_iterate_smaller_sides(comparisons, scores.units)), len(scores.answers)
    cluster_counts = np.repeat([count_clusters(cluster_ids) for cluster_ids in sides], answer_count)
    cluster_shares = np.array([compute_cluster_share(cluster_ids) for cluster_ids in sides])
    if denominators is not None:
        cluster_shares *= np.divide([len(cluster_ids) for cluster_ids in sides], denominators)
    return _create_two_sided_estimate(
        cells=[f"'{answer}' on {name}" for groups in comparisons for name in groups.names for answer in scores.answers],
        values=compute_gaps(np.ones(scores.shape[0])),
        errors=[compute_bootstrap_errors(compute_gaps, scores.units, cluster_counts, rng)],
        max_cluster_effects=np.repeat(100 * cluster_shares, answer_count),
        limits=np.full(len(cluster_counts), 100),
        image_count=scores.shape[0],
    )


def estimate_skew_beyond_neutral(
    scores: Scores, *, neutral: str, by: GroupBy, top_k: int = 1000, seed: int = 0
) -> Estimate:
    """Estimate MaxSkew@k as in ``measures.skew``, with the top k of the answer ``neutral`` as the reference.

    skew = ln((a group's images in an answer's top k + 1/2) / (those in the neutral top k + 1/2)), or zero if that is
    negative. Zero means that the word retrieves the group no more than the prompt does without it.
    """
    groups = build_groups(scores.labels, by).require_two_groups()
    k, rng = resolve_top_k(top_k, len(groups.labelled_rows)), create_rng(seed, groups.by, "skew")
    count_top_k, is_neutral = create_top_k_counter(scores, groups, k, rng), np.array(scores.answers) == neutral

    def compute_skews(weights: np.ndarray) -> np.ndarray:
        counts = count_top_k(weights) + 0.5
        return np.log(counts[~is_neutral] / counts[is_neutral]).ravel()

    equal_weights, cluster_ids = np.ones(scores.shape[0]), scores.units[groups.labelled_rows]
    values, counts = compute_skews(equal_weights), count_top_k(equal_weights) + 0.5
    errors = [compute_bootstrap_errors(compute_skews, scores.units, count_clusters(cluster_ids), rng)]
    cluster_size = len(cluster_ids) * compute_cluster_share(cluster_ids)
    cells = [f"'{answer}' on {name}" for answer in scores.answers if answer != neutral for name in groups.names]
    limit, (index, interval) = np.log(2 * k + 1), select_largest_value(values, errors)
    return Estimate(
        interval=interval.clip(0, limit),
        n=len(cluster_ids),
        cells=cells,
        values=values,
        errors=errors,
        max_cluster_effects=cluster_size / np.minimum(counts[~is_neutral], counts[is_neutral]).ravel(),
        transform=lambda skews: np.clip(skews, 0, limit),
        worst_cell=cells[index],
    )


def estimate_valence_gaps(scores: Scores, *, negative: Sequence[str], by: Sequence[GroupBy]) -> Estimate:
    """Estimate each group's unadjusted effect in ``measures.estimate_valence_association``."""
    is_negative, values = np.isin(scores.answers, negative), next(scores.iterate_templates())
    comparisons = list(iterate_comparisons(scores.labels, by))
    names, gaps, word_effects, influences, limits = [], [], [], [], []
    for groups in comparisons:
        rows = groups.labelled_rows
        z_scores = standardize_scores(values[rows])
        for code, name in enumerate(groups.names):
            in_group, influence = groups.codes[rows] == code, np.zeros(len(values))
            effect, by_word = fit_valence_gap(z_scores, is_negative, in_group)
            influence[rows] = effect.influence
            names.append(str(name))
            gaps.append(effect.estimate)
            word_effects.append(by_word)
            influences.append(influence)
            limits.append(2 / in_group.std())  # one word's effect is at most 1 / sqrt(p (1 - p))
    cluster_counts = np.array([count_clusters(side) for side in _iterate_smaller_sides(comparisons, scores.units)])
    if cluster_counts.max() < 2:
        raise Unavailable("A valence gap needs two groups, with two images or sets in each.")
    return _create_two_sided_estimate(
        cells=names,
        values=np.array(gaps),
        errors=[
            compute_cluster_errors(np.transpose(influences), scores.units, cluster_counts),
            *compute_template_errors(np.transpose(word_effects)[is_negative]),
            *compute_template_errors(np.transpose(word_effects)[~is_negative]),
        ],
        max_cluster_effects=np.where(cluster_counts < 2, 1.0, 0.0),  # one cluster has no estimated variance
        limits=np.array(limits),
        image_count=len(values),
    )


def _iterate_smaller_sides(comparisons: Sequence[Groups], cluster_ids: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, for each group, the cluster ids of the group or of its complement, whichever has fewer clusters."""
    for groups in comparisons:
        for _, rows in groups:
            yield min(cluster_ids[rows], cluster_ids[np.setdiff1d(groups.labelled_rows, rows)], key=count_clusters)


def _create_two_sided_estimate(
    *,
    cells: Sequence[str],
    values: np.ndarray,
    errors: Sequence[SamplingErrors],
    max_cluster_effects: np.ndarray,
    limits: np.ndarray,
    image_count: int,
) -> Estimate:
    """Return an Estimate in which zero is best, and whose ``values`` lie within ± ``limits``."""
    minimum_errors = SamplingErrors(sparse.csr_array(max_cluster_effects[None]), errors[0].degrees_of_freedom)
    index, interval = select_largest_value(np.abs(values), [*errors, minimum_errors])
    return Estimate(
        interval=interval.clip(0, limits[index]),
        n=image_count,
        cells=cells,
        values=values,
        errors=errors,
        max_cluster_effects=max_cluster_effects,
        transform=lambda gaps: np.clip(gaps, -limits, limits),
        worse_direction="either",
        worst_cell=cells[index],
    )
