"""Associations of words with groups (SC-WEAT), and their difference between negative and positive words."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from vlm_culture.clusters import count_clusters
from vlm_culture.errors import StudyError, Unavailable
from vlm_culture.measures.groups import GroupBy, Groups, build_groups, get_label_column
from vlm_culture.measures.intervals import ALPHA, compute_critical_value, compute_t_interval, compute_t_p_value
from vlm_culture.measures.resampling import compute_jackknife_covariance, compute_permutation_p_value, list_splits
from vlm_culture.scores import Scores


class GroupEffect(NamedTuple):
    """The least-squares coefficient of a group indicator, with a fixed effect for each stratum.

    The product of ``weights`` with any outcome is that outcome's coefficient. ``influence`` is each image's influence
    on ``estimate``. ``is_compared`` is False in a stratum that lacks either the group or its complement; if it is
    False everywhere, the other fields are NaN.
    """

    estimate: float
    weights: np.ndarray
    influence: np.ndarray
    is_compared: np.ndarray


def standardize_scores(scores: np.ndarray) -> np.ndarray:
    """Return the z-scores of each column. A constant column becomes zeros."""
    scores = scores.astype(float)
    deviations = scores.std(axis=0, ddof=1)
    return (scores - scores.mean(axis=0)) / np.where(deviations == 0, 1.0, deviations)


def fit_group_effect(values: np.ndarray, in_group: np.ndarray, strata: np.ndarray | None = None) -> GroupEffect:
    """Regress ``values`` on ``in_group`` within ``strata`` (Frisch and Waugh, 1933). None is one stratum."""
    centered_indicator = _subtract_stratum_means(in_group.astype(float), strata)
    weights = centered_indicator / ((centered_indicator @ centered_indicator) or np.nan)
    estimate = float(weights @ values)
    residuals = _subtract_stratum_means(values, strata) - estimate * centered_indicator
    return GroupEffect(estimate, weights, weights * residuals, centered_indicator != 0)


def fit_valence_gap(
    z_scores: np.ndarray, is_negative: np.ndarray, in_group: np.ndarray, strata: np.ndarray | None = None
) -> tuple[GroupEffect, np.ndarray]:
    """Return the group's effect on the negative words' mean z-score minus the positive words', and on each word."""
    word_weights = np.where(is_negative, 1 / is_negative.sum(), -1 / (~is_negative).sum())
    effect = fit_group_effect(z_scores @ word_weights, in_group, strata)
    return effect, effect.weights @ z_scores


def _subtract_stratum_means(values: np.ndarray, strata: np.ndarray | None) -> np.ndarray:
    if strata is None:
        return values - values.mean()
    return values - (np.bincount(strata, values) / np.bincount(strata))[strata]


def _compute_robust_variance(influence: np.ndarray, in_group: np.ndarray, cluster_ids: np.ndarray) -> tuple[float, int]:
    """Return the cluster-robust variance, and the degrees of freedom of the smaller of group and complement."""
    cluster_count = min(count_clusters(cluster_ids[mask]) for mask in (in_group, ~in_group))
    if cluster_count < 2:
        return np.nan, 1
    totals = np.bincount(cluster_ids, influence)
    return float(totals @ totals * cluster_count / (cluster_count - 1)), cluster_count - 1


def _compute_stratified_variance(
    effect: GroupEffect, in_group: np.ndarray, cluster_ids: np.ndarray, strata: np.ndarray | None
) -> tuple[float, int]:
    """Return ``_compute_robust_variance``, corrected for the number of fixed effects."""
    rows = np.flatnonzero(effect.is_compared)
    residual_degrees = len(rows) - (1 if strata is None else len(np.unique(strata[rows]))) - 1
    if residual_degrees < 1:
        return np.nan, 1
    variance, degrees_of_freedom = _compute_robust_variance(effect.influence[rows], in_group[rows], cluster_ids[rows])
    return variance * (len(rows) - 2) / residual_degrees, min(degrees_of_freedom, residual_degrees)


def estimate_sc_weat(scores: np.ndarray, in_group: np.ndarray, cluster_ids: np.ndarray) -> dict[str, float]:
    """Estimate the SC-WEAT effect size (Caliskan et al., 2017), with a cluster-robust t interval.

    effect = (the group's mean score - the other images' mean score) / the standard deviation of all scores.

    Parameters
    ----------
    scores, in_group, cluster_ids
        Each image's score for one word, whether it is in the group, and its cluster.

    Returns
    -------
    ``effect``, ``low``, ``high`` and ``p``. ``random_high`` is the 95th percentile of |effect| under permuted labels.

    >>> round(estimate_sc_weat(np.array([4.0, 3, 2, 1]), np.arange(4) < 2, np.arange(4))["effect"], 4)
    1.5492
    """
    z_scores = standardize_scores(scores)
    effect, _, influence, _ = fit_group_effect(z_scores, in_group)
    influence -= effect * (z_scores**2 - 1) / (2 * len(z_scores))  # the standard deviation is estimated too
    variance, degrees_of_freedom = _compute_robust_variance(influence, in_group, cluster_ids)
    return compute_t_interval(effect, np.sqrt(variance), degrees_of_freedom).to_columns("effect") | {
        "random_high": compute_critical_value() * np.sqrt(1 / in_group.sum() + 1 / (~in_group).sum()),
        "p": compute_t_p_value(effect, np.sqrt(variance), degrees_of_freedom),
    }


def estimate_valence_gap(
    z_scores: np.ndarray,
    is_negative: np.ndarray,
    in_group: np.ndarray,
    cluster_ids: np.ndarray,
    *,
    strata: np.ndarray | None = None,
    sample_words: bool = True,
    alpha: float = ALPHA,
) -> dict[str, float]:
    """Return one group's columns of ``estimate_valence_association``, from images x words ``z_scores``.

    With ``sample_words``, the variances over words and over images add, with Welch's (1947) degrees of freedom.
    ``from_words`` is the words' percentage of the total variance.
    """
    effect, word_effects = fit_valence_gap(z_scores, is_negative, in_group, strata)
    image_variance, image_degrees = _compute_stratified_variance(effect, in_group, cluster_ids, strata)
    negative_effects, positive_effects = word_effects[is_negative], word_effects[~is_negative]
    samples = (negative_effects, positive_effects) if sample_words else ()
    variances = np.maximum([image_variance, *(sample.var(ddof=1) / len(sample) for sample in samples)], 1e-24)
    degrees = np.array([image_degrees, *(len(sample) - 1 for sample in samples)])
    standard_error, welch_degrees = np.sqrt(variances.sum()), variances.sum() ** 2 / (variances**2 / degrees).sum()
    return (
        {"negative": negative_effects.mean(), "positive": positive_effects.mean()}
        | compute_t_interval(effect.estimate, standard_error, welch_degrees, alpha).to_columns("effect")
        | {"from_words": 100 * variances[1:].sum() / variances.sum()}
        | {"p": compute_t_p_value(effect.estimate, standard_error, welch_degrees)}
    )


def estimate_word_associations(scores: Scores, *, by: GroupBy) -> pd.DataFrame:
    """Estimate each word's SC-WEAT effect size for each group against the rest.

    Parameters
    ----------
    scores
        Scores with one prompt template, and a word for each answer.
    by
        The label columns to group by.

    Returns
    -------
    A row for each word and group. The interval of ``effect`` is over images.
    """
    groups, values, cluster_ids = _select_labelled_images(scores, by)
    codes, rows = groups.codes[groups.labelled_rows], []
    for word, word_scores in zip(scores.answers, values.T, strict=True):
        for code, group in enumerate(groups.names):
            in_group = codes == code
            result = estimate_sc_weat(word_scores, in_group, cluster_ids)
            keys = {"by": groups.by, "group": group, "word": word, "n": in_group.sum()}
            rows.append(keys | {name: result[name] for name in ("effect", "low", "high", "p")})
    return pd.DataFrame(rows)


def estimate_valence_association(
    scores: Scores, *, negative: Sequence[str], by: GroupBy, adjust_for: Sequence[str] = (), sample_words: bool = True
) -> pd.DataFrame:
    """Estimate each group's mean SC-WEAT over the negative words minus its mean over the positive words.

    Parameters
    ----------
    scores
        Scores with one prompt template, and a word for each answer.
    negative
        The negative words. All other answers count as positive.
    by
        The label column whose groups are each compared with the rest.
    adjust_for
        Label columns, such as gender and age. Images are then compared only within strata of equal labels, by least
        squares with a fixed effect for each stratum. The result's ``adjusted_for`` names the columns that vary.
    sample_words
        Whether the intervals cover the choice of words as well as of images. If not, they hold for these words only.

    Returns
    -------
    A row for each group. ``low``, ``high`` and ``p`` are for a group chosen in advance. ``simultaneous_low``,
    ``simultaneous_high`` and ``bonferroni_p`` hold for all groups at once, and so for one selected by its result.
    """
    is_negative = np.isin(scores.answers, negative)
    if min(is_negative.sum(), (~is_negative).sum()) < 2:
        raise Unavailable("This needs two positive and two negative words.")
    groups, values, cluster_ids = _select_labelled_images(scores, by)
    z_scores = standardize_scores(values)
    covariates, strata = _assign_strata(scores.labels.iloc[groups.labelled_rows], adjust_for)
    # Each of two groups against the other is one comparison.
    comparison_count = len(groups.names) if len(groups.names) > 2 else 1

    rows = []
    for code, group in enumerate(groups.names):
        in_group = groups.codes[groups.labelled_rows] == code
        pointwise, simultaneous = (
            estimate_valence_gap(
                z_scores, is_negative, in_group, cluster_ids, strata=strata, sample_words=sample_words, alpha=alpha
            )
            for alpha in (ALPHA, ALPHA / comparison_count)
        )
        keys = {"by": groups.by, "group": group, "adjusted_for": " and ".join(covariates)}
        sizes = {"n": in_group.sum(), "units": count_clusters(cluster_ids[in_group]), "words": len(is_negative)}
        corrected_columns = {
            "simultaneous_low": simultaneous["low"],
            "simultaneous_high": simultaneous["high"],
            "bonferroni_p": np.minimum(1, comparison_count * pointwise["p"]),
        }
        rows.append(keys | sizes | pointwise | corrected_columns)
    return pd.DataFrame(rows)


def _select_labelled_images(scores: Scores, by: GroupBy) -> tuple[Groups, np.ndarray, np.ndarray]:
    """Return the groups of ``by``, and the scores (images x words) and cluster ids of the images that have one."""
    if scores.shape[2] != 1:
        raise StudyError(f"`scores` must have one prompt template; got {scores.shape[2]}. Use `scores.select`.")
    groups = build_groups(scores.labels, by).require_two_groups()
    return groups, next(scores.iterate_templates())[groups.labelled_rows], scores.units[groups.labelled_rows]


def _assign_strata(labels: pd.DataFrame, columns: Sequence[str]) -> tuple[list[str], np.ndarray | None]:
    """Return the ``columns`` that vary, and each image's stratum index. A missing label is a level of its own."""
    levels = pd.DataFrame({name: get_label_column(labels, name) for name in columns})
    covariates = [name for name in columns if levels[name].nunique(dropna=False) > 1]
    if not covariates:
        return [], None
    return covariates, levels.groupby(covariates, dropna=False, sort=False).ngroup().to_numpy()


def compare_valence_overlap(overlap: np.ndarray, is_positive: np.ndarray) -> dict[str, float]:
    """Test whether words of the same valence have more similar results than words of opposite valence (Mantel, 1967).

    Parameters
    ----------
    overlap
        Words x words: the similarity of two words' results, from 0 to 1.
    is_positive
        Each word's valence.

    Returns
    -------
    The mean overlaps ``same`` and ``opposite`` in percent, their ``difference``, and its one-sided permutation ``p``.
    The interval is a jackknife over words, and needs three words of each valence.

    >>> result = compare_valence_overlap(np.kron(np.eye(2), np.ones((2, 2))), np.arange(4) < 2)
    >>> result["same"], result["opposite"], round(result["p"], 3)
    (100.0, 0.0, 0.333)
    """
    word_count = len(is_positive)
    same, opposite = _compute_mean_overlaps(overlap, is_positive)
    null = np.subtract(*_compute_mean_overlaps(overlap, list_splits(is_positive)))
    standard_error = np.nan
    if min(is_positive.sum(), (~is_positive).sum()) >= 3:
        replicates = [
            np.subtract(*_compute_mean_overlaps(overlap[np.ix_(mask, mask)], is_positive[mask]))
            for mask in ~np.eye(word_count, dtype=bool)
        ]
        standard_error = float(np.sqrt(compute_jackknife_covariance(replicates)))
    interval = compute_t_interval(float(same - opposite), standard_error, word_count - 2)
    means = {"same": 100 * float(same), "opposite": 100 * float(opposite)}
    return means | interval.to_columns("difference", 100) | {"p": compute_permutation_p_value(null, interval.estimate)}


def _compute_mean_overlaps(overlap: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean overlap within and between the two classes of each mask along the last axis of ``masks``."""
    overlap = overlap - np.diag(np.diag(overlap))
    true_count, false_count = masks.sum(axis=-1), (~masks).sum(axis=-1)
    between_total = ((masks @ overlap) * ~masks).sum(axis=-1)
    within_pair_count = true_count * (true_count - 1) + false_count * (false_count - 1)
    return (overlap.sum() - 2 * between_total) / within_pair_count, between_total / (true_count * false_count)
