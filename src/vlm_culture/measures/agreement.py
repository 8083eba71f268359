"""Agreement between rankings (Spearman's rho) and between raters (Cohen's and Fleiss's kappa)."""

import numpy as np
from numpy.typing import ArrayLike

from vlm_culture.measures.intervals import (
    ALPHA,
    Interval,
    compute_critical_value,
    compute_percentile_bounds,
    compute_t_interval,
)
from vlm_culture.measures.resampling import DRAW_COUNT, compute_permutation_p_value, create_rng, list_permutations

_KAPPA_BOOTSTRAP_SAMPLE_COUNT = 200


def compute_normalized_ranks(values: np.ndarray) -> np.ndarray:
    """Return centered ranks of unit norm along the last axis, or zeros if all ``values`` tie.

    The dot product of two results is Spearman's rho.
    """
    from scipy.stats import rankdata  # scipy.stats takes half a second to import

    ranks = rankdata(np.round(values, 12), axis=-1)
    ranks = ranks - ranks.mean(axis=-1, keepdims=True)
    return ranks / np.maximum(np.linalg.norm(ranks, axis=-1, keepdims=True), 1e-12)


def compute_spearman_rho(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return Spearman's (1904) rho along the last axis of ``first`` and ``second``, or 0 where either is constant."""
    return (compute_normalized_ranks(first) * compute_normalized_ranks(second)).sum(axis=-1)


def estimate_rank_agreement(first: np.ndarray, second: np.ndarray) -> tuple[Interval, float]:
    """Estimate Spearman's rho between two samples.

    Parameters
    ----------
    first, second
        Paired one-dimensional samples.

    Returns
    -------
    rho with a percentile bootstrap interval over pairs, and its one-sided permutation p-value.
    """
    size, rho = len(first), float(compute_spearman_rho(first, second))
    indices = create_rng("countries").integers(size, size=(DRAW_COUNT, size))
    low, high = np.clip(compute_percentile_bounds(compute_spearman_rho(first[indices], second[indices])), -1, 1)
    null = compute_spearman_rho(first[list_permutations(size)], second)
    return Interval(rho, float(low), float(high)), compute_permutation_p_value(null, rho)


def compute_rho_interval(rho: float, n: int, alpha: float = ALPHA) -> Interval:
    """Compute the interval of Bonett and Wright (2000), in which atanh(rho) has the variance (1 + rho²/2) / (n - 3).

    A perfect correlation counts as half of one adjacent transposition, so that atanh stays finite.

    Parameters
    ----------
    rho, n
        Spearman's rho, and the number of pairs.
    alpha
        The significance level.

    Returns
    -------
    ``rho`` with its bounds, which are -1 and 1 for up to three pairs.

    >>> [round(bound, 2) for bound in compute_rho_interval(0.84, 15)]
    [0.84, 0.51, 0.95]
    """
    if n <= 3:
        return Interval(rho, -1.0, 1.0)
    max_rho = 1 - 6 / (n * (n**2 - 1))
    clipped_rho = np.clip(rho, -max_rho, max_rho)
    fisher_z = compute_t_interval(np.arctanh(clipped_rho), np.sqrt((1 + clipped_rho**2 / 2) / (n - 3)), alpha=alpha)
    return Interval(rho, min(rho, float(np.tanh(fisher_z.low))), max(rho, float(np.tanh(fisher_z.high))))


def compute_rho_p_value(rho: float, n: int) -> float:
    """Return the one-sided permutation p-value of Spearman's ``rho`` on ``n`` pairs with no ties.

    >>> round(compute_rho_p_value(1, 3), 3)
    0.167
    """
    ranks = compute_normalized_ranks(np.arange(n))
    return compute_permutation_p_value(ranks[list_permutations(n)] @ ranks, rho)


def correlate_with_survey(
    model_means: np.ndarray,
    model_draws: np.ndarray,
    survey_means: np.ndarray,
    survey_errors: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, float]:
    """Compare a model's ranking of contexts with a survey's, averaged over value types and foundations.

    Where the model's means all tie, rho counts as 0. A tied pair counts as half concordant.

    Parameters
    ----------
    model_means, model_draws
        Value types x foundations x contexts, and draws of that array along a first axis.
    survey_means, survey_errors
        Foundations x contexts: the means, and their standard errors.
    rng
        The generator of the survey's draws.

    Returns
    -------
    Spearman's ``rho`` with its bounds, and the one-sided permutation p-values ``p`` and ``p_inverse``. ``agreement`` is
    the proportion of concordant pairs of contexts, and is 1/2 for unrelated rankings. ``clear_pairs`` counts the pairs
    that differ significantly in the survey, and ``agreement_on_clear`` is the proportion among those.
    """
    context_count = survey_means.shape[-1]
    model_ranks = compute_normalized_ranks(model_means).mean(axis=0)
    survey_ranks = compute_normalized_ranks(survey_means)
    rho = float((model_ranks * survey_ranks).sum(axis=-1).mean())
    null = (survey_ranks[:, list_permutations(context_count)] * model_ranks[:, None]).sum(axis=-1).mean(axis=0)
    survey_draws = survey_means + survey_errors * rng.standard_normal((len(model_draws), *survey_means.shape))
    # Noise attenuates a mean of rank correlations, so the draws of that mean would give too narrow an interval.
    lows, highs = compute_percentile_bounds(compute_spearman_rho(model_draws, survey_draws[:, None]))

    first, second = np.triu_indices(context_count, 1)
    survey_gaps = survey_means[:, first] - survey_means[:, second]
    model_gaps = np.round(model_means[..., first] - model_means[..., second], 12)
    concordance = (1 + np.sign(model_gaps) * np.sign(survey_gaps)).mean(axis=0) / 2
    margins = compute_critical_value() * np.hypot(survey_errors[:, first], survey_errors[:, second])
    is_significant = np.abs(survey_gaps) > margins
    return {
        "rho": rho,
        "low": float(np.minimum(lows.mean(), rho)),
        "high": float(np.maximum(highs.mean(), rho)),
        "p": compute_permutation_p_value(null, rho),
        "p_inverse": compute_permutation_p_value(-null, -rho),
        "agreement": concordance.mean(),
        "clear_pairs": is_significant.sum(),
        "agreement_on_clear": concordance[is_significant].mean() if is_significant.any() else np.nan,
    }


def estimate_cohens_kappa(counts: ArrayLike) -> Interval:
    """Estimate Cohen's (1960) kappa for two raters. Zero is chance agreement.

    Parameters
    ----------
    counts
        The square contingency table of the raters' labels.

    Returns
    -------
    Kappa, with the asymptotic interval of Fleiss, Cohen and Everitt (1969).
    """
    from statsmodels.stats import inter_rater  # it takes a second to import

    with np.errstate(invalid="ignore", divide="ignore"):
        result = inter_rater.cohens_kappa(counts)
    return Interval(result.kappa, result.kappa_low, result.kappa_upp).clip(-1, 1)


def estimate_fleiss_kappa(counts: np.ndarray) -> Interval:
    """Estimate Fleiss's (1971) kappa for several raters. Zero is chance agreement.

    Parameters
    ----------
    counts
        Items x labels: the number of raters who gave each label.

    Returns
    -------
    Kappa, with a percentile bootstrap interval over items. All are NaN with one label or one rater.
    """
    from statsmodels.stats import inter_rater

    if counts.shape[1] < 2 or counts[0].sum() < 2:
        return Interval(np.nan, np.nan, np.nan)
    indices = np.random.default_rng(0).integers(len(counts), size=(_KAPPA_BOOTSTRAP_SAMPLE_COUNT, len(counts)))
    with np.errstate(invalid="ignore"):
        draws = np.array([inter_rater.fleiss_kappa(counts[rows]) for rows in indices])
    low, high = compute_percentile_bounds(draws[~np.isnan(draws)])
    return Interval(inter_rater.fleiss_kappa(counts), float(low), float(high))
