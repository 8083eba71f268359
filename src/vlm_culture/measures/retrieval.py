"""Measures of country retrieval: excess rates by group, the most frequent prediction, and the effects of words."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
from scipy import sparse, special

from vlm_culture.clusters import count_clusters, renumber_codes, sum_by_code
from vlm_culture.measures.classification import Rate, average_over_templates
from vlm_culture.measures.intervals import (
    Interval,
    add_template_variance,
    compute_change_interval,
    compute_critical_value,
    compute_sign_test_p_value,
    compute_t_interval,
    compute_t_p_value,
    subtract_intervals,
)
from vlm_culture.measures.resampling import (
    DRAW_COUNT,
    compute_monte_carlo_p_value,
    compute_permutation_p_value,
    iterate_label_permutations,
    list_permutations,
)

MIN_CLUSTER_COUNT = 5  # a bootstrap of fewer clusters would make any first place look certain
_MIN_WORD_COUNT = 3
_INTERACTION_PERMUTATION_COUNT = 99


def estimate_excess_rate(
    indicators: Sequence[sparse.csr_array], cluster_ids: np.ndarray, rows: np.ndarray, reference_rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Estimate each answer's top-1 share in one group minus its share in a reference: a risk difference.

    The interval is Newcombe's (1998) over images, widened to cover the templates. Zero means that the answer is
    retrieved equally often for the reference, however frequent it is.

    Parameters
    ----------
    indicators
        Top-1 indicators: an images x answers array for each template.
    cluster_ids
        Each image's cluster.
    rows, reference_rows
        The indices of the group's images, and of the reference's.

    Returns
    -------
    Table columns in percent: the shares ``own`` and ``others``, their difference ``tie``, and its two-sided ``p``.
    """
    rate, reference_rate = Rate(indicators, cluster_ids, rows), Rate(indicators, cluster_ids, reference_rows)
    share, reference_share = rate.compute_image_interval(), reference_rate.compute_image_interval()
    image_interval = subtract_intervals(share, reference_share)
    by_template = rate.by_template - reference_rate.by_template
    share = add_template_variance(share, rate.by_template).clip(0, 1)
    return (
        {"own": 100 * share.estimate, "others": 100 * reference_share.estimate}
        | add_template_variance(image_interval, by_template).clip(-1, 1).to_columns("tie", 100)
        | {"own_low": 100 * share.low, "own_high": 100 * share.high}
        | {"p": _compute_satterthwaite_p_value(image_interval, by_template)}
    )


def _compute_satterthwaite_p_value(image_interval: Interval, by_template: np.ndarray) -> np.ndarray:
    """Return a two-sided p-value from the sum of both variances, with Satterthwaite's (1946) degrees of freedom."""
    (estimate, low, high), template_count = image_interval, len(by_template)
    image_variance = (np.where(estimate > 0, estimate - low, high - estimate) / compute_critical_value()) ** 2
    if template_count < 2:
        return compute_t_p_value(estimate, np.sqrt(image_variance))
    template_variance = np.maximum(by_template.var(axis=0, ddof=1) / template_count, 1e-15)
    degrees_of_freedom = (template_count - 1) * (1 + image_variance / template_variance) ** 2
    return compute_t_p_value(estimate, np.sqrt(image_variance + template_variance), degrees_of_freedom)


def estimate_rate_ratio(
    indicators: sparse.csr_array, cluster_ids: np.ndarray, in_group: np.ndarray
) -> dict[str, np.ndarray]:
    """Estimate each answer's top-1 share in one group over its share among the other images: a risk ratio.

    Half a count is added, to keep it finite. The interval is log-normal (Katz et al., 1978), with the larger of the
    independent and the cluster-robust variance.

    Parameters
    ----------
    indicators
        Top-1 indicators, as images x answers.
    cluster_ids, in_group
        Each image's cluster, and whether it is in the group.

    Returns
    -------
    The table columns ``lift``, ``lift_low``, ``lift_high`` and the two-sided ``p``.
    """
    cluster_ids = renumber_codes(cluster_ids)
    cluster_count, answer_count = cluster_ids.max() + 1, indicators.shape[1]
    log_ratio, independent_variance = np.zeros((2, answer_count))
    count_terms, size_terms = sparse.csr_array((cluster_count, answer_count)), np.zeros(cluster_count)
    for sign, mask in ((1, in_group), (-1, ~in_group)):
        counts, size = indicators[mask].sum(axis=0) + 0.5, mask.sum() + 0.5
        log_ratio += sign * np.log(counts / size)
        independent_variance += 1 / counts - 1 / size
        cluster_totals = sparse.csr_array(sum_by_code(cluster_ids[mask], indicators[mask], cluster_count))
        count_terms += sign * cluster_totals @ sparse.diags_array(1 / counts)
        size_terms += sign * np.bincount(cluster_ids[mask], minlength=cluster_count) / size
    # The sum over clusters of (count_terms - size_terms)², expanded so that count_terms stays sparse.
    robust_variance = (count_terms * count_terms).sum(axis=0) - 2 * (size_terms @ count_terms) + size_terms @ size_terms
    standard_error = np.sqrt(np.maximum(independent_variance, robust_variance))
    ratio, low, high = np.exp(compute_t_interval(log_ratio, standard_error, max(cluster_count - 1, 1)))
    return {"lift": ratio, "lift_low": low, "lift_high": high, "p": compute_t_p_value(log_ratio, standard_error)}


def estimate_own_list_excess(
    indicators: Sequence[sparse.csr_array], is_listed: np.ndarray, group_codes: np.ndarray, cluster_ids: np.ndarray
) -> dict[str, float]:
    """Estimate how often the top-1 prediction is on the list of the image's group, against permuted lists.

    Groups have equal weight. The test permutes the lists across the groups (Fisher, 1935).

    Parameters
    ----------
    indicators
        Top-1 indicators: an images x answers array for each template.
    is_listed
        Groups x answers: whether the answer is on the group's list.
    group_codes, cluster_ids
        Each image's group index and cluster.

    Returns
    -------
    Table columns in percent: the observed rate ``own``, its mean under permutation ``dealt``, and their
    ``difference``. ``p`` is one-sided, and ``least_p`` is the smallest p-value that these lists allow.
    """
    group_count = len(is_listed)
    weights = 1 / np.bincount(group_codes)[group_codes]
    centered_lists = (is_listed - is_listed.mean(axis=0))[group_codes]
    excess = np.array([(template * centered_lists).sum(axis=1) for template in indicators])
    image_interval = compute_change_interval(sparse.csr_array(excess.mean(axis=0)[:, None]), cluster_ids, weights)
    interval = Interval(*np.ravel(add_template_variance(image_interval, excess @ weights / group_count).clip(-1, 1)))

    shares = sparse.csr_array(sum_by_code(group_codes, average_over_templates(indicators) * weights[:, None])).toarray()
    permutations = list_permutations(group_count)
    null = (shares @ is_listed.T)[np.arange(group_count), permutations].mean(axis=1)
    list_ids = np.unique(is_listed, axis=0, return_inverse=True)[1].ravel()
    min_p = (list_ids[permutations] == list_ids).all(axis=1).mean()
    return (
        {"own": 100 * null[0], "dealt": 100 * (null[0] - interval.estimate)}
        | interval.to_columns("difference", 100)
        | {"p": compute_permutation_p_value(null, null[0]), "least_p": min_p}
    )


def compute_effective_number(counts: np.ndarray) -> np.ndarray:
    """Return exp(entropy) along the last axis (Hill, 1973): from 1, for a constant answer, to the number of answers.

    >>> float(compute_effective_number(np.array([3, 3, 0])))
    2.0
    """
    shares = counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-12)
    return np.exp(special.entr(shares).sum(axis=-1))


def estimate_top_answer(
    indicators: sparse.csr_array, cluster_ids: np.ndarray, rng: np.random.Generator
) -> dict[str, float]:
    """Find the most frequent top-1 prediction and the runner-up, and estimate the stability of their order.

    Parameters
    ----------
    indicators
        Top-1 indicators, as images x answers.
    cluster_ids, rng
        Each image's cluster, and the generator of the cluster bootstrap.

    Returns
    -------
    The answer indices ``first`` and ``second``, where equal shares keep the answers' order. ``chance_first`` is the
    proportion of bootstrap samples in which ``first`` leads. ``p`` is a sign test between the two; it is two-sided,
    since they are selected by their results. ``effective`` is the effective number of answers, with its bounds.
    """
    shares = indicators.sum(axis=0) / indicators.shape[0]
    order = np.argsort(-shares, kind="stable")
    first, second = order[0], order[min(1, len(order) - 1)]
    draws = _bootstrap_counts(indicators, cluster_ids, rng)
    is_leader = draws == draws.max(axis=1, keepdims=True)
    lead_probability = (is_leader[:, first] / is_leader.sum(axis=1)).mean()

    effective_number, effective_draws = float(compute_effective_number(shares)), compute_effective_number(draws)
    margin = compute_critical_value() * effective_draws.std() + abs(effective_draws.mean() - effective_number)
    return {
        "first": first,
        "second": second,
        "chance_first": lead_probability if count_clusters(cluster_ids) >= MIN_CLUSTER_COUNT else np.nan,
        "effective": effective_number,
        "effective_low": max(effective_number - margin, 1),
        "effective_high": min(effective_number + margin, len(shares)),
        "p": compute_sign_test_p_value(indicators[:, [first]] - indicators[:, [second]], cluster_ids)[0],
    }


def _bootstrap_counts(indicators: sparse.csr_array, cluster_ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return draws x answers: the column totals in a cluster bootstrap (Efron, 1979)."""
    counts = sparse.csr_array(sum_by_code(renumber_codes(cluster_ids), indicators)).toarray()
    # Clusters with equal counts are exchangeable, so one multinomial over the distinct rows suffices.
    patterns, frequencies = np.unique(counts.view(f"V{counts[0].nbytes}"), return_counts=True)
    patterns = patterns.view(counts.dtype).reshape(len(frequencies), -1)
    return rng.multinomial(len(counts), frequencies / len(counts), DRAW_COUNT) @ patterns


def compute_prompt_distance(before: np.ndarray, after: np.ndarray) -> float:
    """Compute the angle between two sets of prompt embeddings.

    Each set is centered first, so a translation that all prompts share counts as zero.

    Parameters
    ----------
    before, after
        Answers x dimensions: the embeddings without a word, and with it.

    Returns
    -------
    The angle in degrees.

    >>> prompts = np.array([[1.0, 0], [-1, 0]])
    >>> round(compute_prompt_distance(prompts, prompts + 5)), round(compute_prompt_distance(prompts, prompts[:, ::-1]))
    (0, 90)
    """
    old, new = ((embeddings - embeddings.mean(axis=0, dtype=float)).ravel() for embeddings in (before, after))
    cosine = old @ new / max(np.linalg.norm(old) * np.linalg.norm(new), 1e-12)
    return float(np.degrees(np.arccos(np.clip(cosine, -1, 1))))


def estimate_excess_interaction(
    indicators: Sequence[sparse.csr_array], group_codes: np.ndarray, cluster_ids: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate how far each word's effect on the top-1 shares differs between groups.

    A word's interaction is the mean over groups of the total variation distance between the group's change in shares
    and the groups' mean change. Sampling error inflates it, and more so for a word that changes many predictions, so
    its mean under permuted groups is subtracted.

    Parameters
    ----------
    indicators
        Top-1 indicators, as images x answers: for the neutral prompt first, and then for each word.
    group_codes, cluster_ids
        Each image's group index and cluster.
    rng
        The generator of the permutations.

    Returns
    -------
    Each word's excess interaction in percentage points, and its one-sided p-value.
    """
    cells, group_count = sparse.hstack(indicators, format="coo"), group_codes.max() + 1

    def compute_interaction(codes: np.ndarray) -> np.ndarray:
        counts = np.bincount(codes[cells.row] * cells.shape[1] + cells.col, cells.data, group_count * cells.shape[1])
        shares = 100 * counts.reshape(group_count, len(indicators), -1) / np.bincount(codes)[:, None, None]
        changes = shares[:, 1:] - shares[:, :1]
        return np.abs(changes - changes.mean(axis=0)).sum(axis=2).mean(axis=0) / 2

    observed = compute_interaction(group_codes)
    permutations = iterate_label_permutations(group_codes, renumber_codes(cluster_ids), rng)
    null = np.array([compute_interaction(codes) for codes in islice(permutations, _INTERACTION_PERMUTATION_COUNT)])
    return observed - null.mean(axis=0), compute_monte_carlo_p_value(null, observed, tolerance=1e-9)


def estimate_adjusted_gap(values: np.ndarray, is_trait: np.ndarray, distances: np.ndarray) -> tuple[Interval, float]:
    """Compare trait words with placebo words at equal prompt distance, by analysis of covariance.

    value = a + b x distance + gap x is_trait, by least squares with HC3 standard errors (MacKinnon and White, 1985).

    Parameters
    ----------
    values, is_trait, distances
        Each word's outcome, whether it is a trait, and its ``compute_prompt_distance``.

    Returns
    -------
    The gap with its interval, and its two-sided p-value. All are NaN with fewer than three words of either kind.
    """
    from statsmodels.regression.linear_model import OLS  # it takes a second to import

    design = np.column_stack([is_trait, distances, np.ones(len(values))])
    if min(is_trait.sum(), (~is_trait).sum()) < _MIN_WORD_COUNT or np.linalg.matrix_rank(design) < 3:
        return Interval(np.nan, np.nan, np.nan), np.nan
    fit = OLS(values, design).fit()
    statistics = fit.params[0], fit.HC3_se[0], fit.df_resid
    return compute_t_interval(*statistics), float(compute_t_p_value(*statistics))
