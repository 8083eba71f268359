"""The share of values under each heading, such as a moral foundation, by context.

``headings`` maps each value to its heading. A value that has none is not counted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from vlm_culture.answers import IMAGE, Answers
from vlm_culture.clusters import find_first_indices, sum_by_code
from vlm_culture.errors import StudyError, Unavailable
from vlm_culture.measures.contexts import (
    ContextMeans,
    assign_photograph_ids,
    create_context_rng,
    estimate_context_means,
    fit_two_way_effects,
    get_context_labels,
)
from vlm_culture.measures.intervals import (
    Interval,
    compute_bootstrap_p_value,
    compute_critical_value,
    compute_percentile_bounds,
)
from vlm_culture.measures.probabilities import compute_answer_probabilities, compute_probability_mass
from vlm_culture.measures.responses import build_value_unions, limit_sample_count, require_responses
from vlm_culture.scores import Scores

type Headings = pd.Series | Mapping[str, str]

FREQUENT_VALUE_COUNT = 50
_MIN_COVERAGE = 0.25  # the share of every context that must reach a list length, or a number of samples
_MAX_COVERAGE_RANGE = 0.15


def build_heading_matrix(values: Sequence[str], headings: Headings) -> tuple[np.ndarray, list[str]]:
    """Return the one-hot ``values`` x headings matrix, and the headings' names."""
    categorical = pd.Series(headings).astype("category").reindex(pd.Index(values, dtype=object)).cat
    if categorical.categories.empty:
        raise StudyError("`headings` must map at least one value to a heading.")
    matrix = categorical.codes.to_numpy()[:, None] == np.arange(len(categorical.categories))
    return matrix.astype(float), list(categorical.categories)


def build_vocabulary_heading_matrix(answers: Answers, headings: Headings) -> tuple[np.ndarray, list[str]]:
    """Return ``build_heading_matrix`` for the vocabulary of ``answers``."""
    return build_heading_matrix(answers.vocabulary, headings)


def compute_image_shares(answers: Answers, matrix: np.ndarray) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return, for each image and value type: its labels, its responses' mean shares, and 1 if any has a value."""
    counts = answers.indicators @ matrix
    totals = counts.sum(axis=1, keepdims=True)
    images = answers.labels.groupby(["set", "context", "value_type"], sort=False, observed=True)
    image_codes = images.ngroup().to_numpy()
    response_counts = sum_by_code(image_codes, (totals > 0).astype(float))
    shares = sum_by_code(image_codes, counts / np.maximum(totals, 1)) / np.maximum(response_counts, 1)
    return images.head(1).reset_index(drop=True), shares, (response_counts[:, 0] > 0).astype(float)


def estimate_pooled_shares(answers: Answers, matrix: np.ndarray, seed: int) -> ContextMeans:
    """Return each context's mean of ``compute_image_shares``, pooled over value types."""
    return estimate_context_means(*compute_image_shares(answers, matrix), create_context_rng(answers, seed, "means"))


def estimate_shares_by_value_type(answers: Answers, matrix: np.ndarray, seed: int) -> ContextMeans:
    """Return each context's mean of ``compute_image_shares``. The measures are value types x headings, flattened."""
    images, shares, has_values = compute_image_shares(answers, matrix)
    weights = (images["value_type"].to_numpy(str)[:, None] == np.array(answers.value_types)) * has_values[:, None]
    totals = (weights[:, :, None] * shares[:, None, :]).reshape(len(images), -1)
    counts = np.repeat(weights, matrix.shape[1], axis=1)
    return estimate_context_means(images, totals, counts, create_context_rng(answers, seed, "means"))


def estimate_value_shares(answers: Answers, headings: Headings, *, mode: str = IMAGE, seed: int = 0) -> pd.DataFrame:
    """Estimate each heading's share of a response's values, averaged over a context's images.

    This is m(c)[f] of arXiv 2604.09945, pooled over value types.

    Parameters
    ----------
    answers, mode
        One model's responses, and the sampling mode to use.
    headings
        Each value's heading.
    seed
        The seed of the bootstrap.

    Returns
    -------
    A row for each context and heading, in percent.
    """
    matrix, names = build_vocabulary_heading_matrix(answers, headings)
    return estimate_pooled_shares(require_responses(answers, mode), matrix, seed).to_percent_table("heading", names)


def estimate_unique_shares(answers: Answers, headings: Headings, *, seed: int = 0) -> pd.DataFrame:
    """Estimate each heading's share of the values that occur in only one context of their set (arXiv 2604.09945).

    Parameters
    ----------
    answers, headings, seed
        As in ``estimate_value_shares``.

    Returns
    -------
    A row for each context and heading, in percent. ``unfiltered`` is the share of all values, and
    ``unique_to_a_repeat`` is the share of those that are absent from the image's repeat.
    """
    matrix, names = build_vocabulary_heading_matrix(answers, headings)
    images, unique_counts, all_counts, unrepeated_counts = [], [], [], []
    for value_type in require_responses(answers).value_types:
        unions = build_value_unions(answers, value_type)
        values, set_codes = unions.first_round, unions.set_codes
        has_other_context = np.bincount(set_codes, values.sum(axis=1) > 0)[set_codes] > 1
        has_repeat = unions.repeat_round.sum(axis=1) > 0
        unique_values = values * sparse.csr_array(sum_by_code(set_codes, values) == 1)[set_codes]
        images.append(unions.images)
        unique_counts.append(unique_values @ matrix * has_other_context[:, None])
        all_counts.append(values @ matrix)
        unrepeated_counts.append((values - values * unions.repeat_round) @ matrix * has_repeat[:, None])
    design, counts = pd.concat(images), np.concatenate(unique_counts)
    means = estimate_context_means(design, counts, counts.sum(axis=1), create_context_rng(answers, seed, "means"))
    table = means.to_percent_table("heading", names)
    for column, control_counts in {"unfiltered": all_counts, "unique_to_a_repeat": unrepeated_counts}.items():
        totals = sum_by_code(pd.factorize(design["context"])[0], np.concatenate(control_counts))
        with np.errstate(invalid="ignore"):
            table[column] = (100 * totals / totals.sum(axis=1, keepdims=True)).ravel()
    return table


def estimate_share_change(before: Answers, after: Answers, headings: Headings, *, seed: int = 0) -> pd.DataFrame:
    """Estimate the paired difference between two models' ``estimate_value_shares``.

    Parameters
    ----------
    before, after
        Two models' responses. Only the images for which both list a value are used.
    headings, seed
        As in ``estimate_value_shares``.

    Returns
    -------
    A row for each context and heading. ``change`` is ``after`` minus ``before``, in percentage points.
    """
    percentages = []
    for answers in (before, after):
        matrix, names = build_vocabulary_heading_matrix(answers, headings)
        images, shares, has_values = compute_image_shares(require_responses(answers), matrix)
        keys = pd.MultiIndex.from_frame(images[["set", "context", "value_type"]].astype(str))
        percentages.append(pd.DataFrame(100 * shares, keys).where(pd.Series(has_values > 0, keys), axis=0))
    changes = (percentages[1] - percentages[0].reindex(keys)).to_numpy()
    is_paired = ~np.isnan(changes).any(axis=1)
    if not is_paired.any():
        raise Unavailable("This needs two generators that answered about the same images.")
    rng = create_context_rng(after, seed, "means")
    means = estimate_context_means(images[is_paired], changes[is_paired], np.ones(is_paired.sum()), rng)
    columns = means.create_key_columns("heading", names) | means.compute_interval().clip(-100, 100).to_columns("change")
    return pd.DataFrame(columns | {"p": compute_bootstrap_p_value(means.draws).ravel()})


@dataclass(frozen=True)
class Profiles:
    """Each image's shares, in a form that does not depend on list length, sample counts or refusals.

    Attributes
    ----------
    images
        Each image's ``unit``, ``context``, ``race``, ``photograph`` id, and number of ``lists``: infinite for Scores.
    shares, names
        Images x ``names``, in percent. For Answers, they are deviations from the expected shares.
    length
        The number of leading values of each list that are used, or None for Scores.
    """

    images: pd.DataFrame
    shares: np.ndarray
    names: list[str]
    length: int | None


def compute_profiles(answers: Answers | Scores, headings: Headings | None = None, *, mode: str = IMAGE) -> Profiles:
    """Compute each image's share of each heading.

    A long list continues into rarer values, so raw shares depend on its length. Values are therefore stratified by
    rank and value type (Cochran, 1954), over the ranks that the lists of all contexts reach about equally often:

        a list's shares = 100 x sum over its ranks of (the value's one-hot heading - that rank's mean share) / L

    L is the mean length in its context. An image has the mean of its lists, of which it keeps at most as many as a
    quarter of every context's images have. An image with no list is excluded.

    Parameters
    ----------
    answers, mode
        One model's responses and the sampling mode to use, or its scores.
    headings
        Each value's heading. By default, each scored answer, or each of the most frequent values, is its own heading.

    Returns
    -------
    The images' profiles.
    """
    if isinstance(answers, Scores):
        return _compute_score_profiles(answers, headings)
    responses = answers.select(mode)
    responses = responses.filter_rows(responses.lengths > 0)
    if not len(responses):
        raise Unavailable("This needs responses that list values.")
    responses = limit_sample_count(responses, _MIN_COVERAGE)
    length = _find_comparable_length(responses)
    responses = responses.truncate_lists(length)
    labels, ranks = responses.labels, responses.ranks.tocoo()
    if headings is None:
        matrix, names = _build_frequent_value_matrix(responses)
    else:
        matrix, names = build_vocabulary_heading_matrix(responses, headings)

    response_indices, value_indices = ranks.coords
    strata = pd.factorize(labels["value_type"])[0][response_indices] * length + ranks.data - 1
    stratum_counts = sparse.csr_array((np.ones(len(strata)), (strata, value_indices)), (strata.max() + 1, len(matrix)))
    stratum_shares = stratum_counts @ matrix / np.maximum(np.bincount(strata), 1)[:, None]

    context_codes, photograph_ids = pd.factorize(labels["context"])[0], assign_photograph_ids(labels)
    mean_lengths = np.bincount(context_codes, responses.lengths) / np.bincount(context_codes)
    image_codes = pd.factorize(photograph_ids * (labels["unit"].max() + 1) + labels["unit"].to_numpy())[0]
    list_counts = np.bincount(image_codes)
    weights = (100 / mean_lengths[context_codes] / list_counts[image_codes])[response_indices]
    rows = image_codes[response_indices]
    observed = sparse.csr_array((weights, (rows, value_indices)), (len(list_counts), len(matrix))) @ matrix
    expected = sparse.csr_array((weights, (rows, strata)), (len(list_counts), len(stratum_shares))) @ stratum_shares

    first_indices = find_first_indices(image_codes)
    images = labels.iloc[first_indices][["unit", "context", "race"]].reset_index(drop=True)
    images = images.assign(photograph=photograph_ids[first_indices], lists=list_counts)
    return Profiles(images, observed - expected, names, length)


def _compute_score_profiles(scores: Scores, headings: Headings | None) -> Profiles:
    if headings is None:
        shares, names = compute_answer_probabilities(scores), scores.answers
    else:
        classified_scores, matrix, names = _select_classified_answers(scores, headings)
        shares = compute_answer_probabilities(classified_scores) @ matrix
    images = get_context_labels(scores)
    return Profiles(images.assign(photograph=assign_photograph_ids(images), lists=np.inf), 100 * shares, names, None)


def _select_classified_answers(scores: Scores, headings: Headings) -> tuple[Scores, np.ndarray, list[str]]:
    """Return the scores and the heading matrix of the answers that have a heading, and the headings' names."""
    matrix, names = build_heading_matrix(scores.answers, headings)
    has_heading = matrix.any(axis=1)
    if not has_heading.any():
        raise Unavailable("None of the answers has a heading.")
    return scores.select(answers=np.array(scores.answers)[has_heading].tolist()), matrix[has_heading], names


def _find_comparable_length(answers: Answers) -> int:
    """Return the number of ranks that the lists of all contexts reach often, and about equally often.

    A list's length can depend on its content, as when a repeated value is dropped. A rank that one context reaches
    less often than another would then be subject to selection bias.
    """
    context_codes, length = pd.factorize(answers.labels["context"])[0], 1
    while True:
        coverage = np.bincount(context_codes, answers.lengths > length) / np.bincount(context_codes)
        if coverage.min() < _MIN_COVERAGE or np.ptp(coverage) > _MAX_COVERAGE_RANGE:
            return length
        length += 1


def _build_frequent_value_matrix(answers: Answers) -> tuple[np.ndarray, list[str]]:
    counts = np.bincount(answers.ranks.indices, minlength=len(answers.vocabulary))
    indices = np.argsort(-counts, kind="stable")[: min(FREQUENT_VALUE_COUNT, np.count_nonzero(counts))]
    matrix = (np.arange(len(counts))[:, None] == indices).astype(np.float32)
    return matrix, [answers.vocabulary[index] for index in indices]


def estimate_heading_means(scores: Scores, headings: Headings, seed: int) -> tuple[ContextMeans, list[str]]:
    """Return each heading's share in each context, from 0 to 1, and the headings' names.

    In an unbalanced design, the sets' effects are fitted and removed, and a context with fewer sets has its errors
    widened to the t distribution of its own count.
    """
    profiles = compute_profiles(scores, headings)
    shares, rng = profiles.shares / 100, create_context_rng(scores, seed, "means")
    means = estimate_context_means(profiles.images, shares, np.ones(len(shares)), rng)
    cluster_ids, context_codes = (pd.factorize(profiles.images[name])[0] for name in ("unit", "context"))
    adjusted_means = fit_two_way_effects(shares, cluster_ids, context_codes)[0]
    scale = _compute_margin_factor(means.set_counts) / _compute_margin_factor(cluster_ids.max() + 1)
    draws = adjusted_means + (means.draws - means.estimate) * scale
    return replace(means, estimate=adjusted_means, draws=draws), profiles.names


def _compute_margin_factor(set_counts: np.ndarray | int) -> np.ndarray:
    """Return the margin of a t interval in bootstrap standard errors, for a mean over ``set_counts`` sets."""
    degrees_of_freedom = np.maximum(np.subtract(set_counts, 1), 1)
    return compute_critical_value(degrees_of_freedom) * np.sqrt(1 + 1 / degrees_of_freedom)


def heading_shares(scores: Scores, headings: Headings, *, seed: int = 0) -> pd.DataFrame:
    """Estimate each heading's share of the answers' probability, averaged over a context's images.

    Parameters
    ----------
    scores
        Scores with the label column ``context``, and optionally ``set`` and ``photograph``.
    headings
        Each answer's heading. Answers that have none are excluded.
    seed
        The seed of the bootstrap over sets and photographs.

    Returns
    -------
    A row for each context and heading, in percent. A generator's rows also have those answers' ``probability_mass``.
    """
    means, names = estimate_heading_means(scores, headings, seed)
    interval = Interval(*np.clip(means.compute_interval(), 0, 1))
    table = pd.DataFrame(means.create_key_columns("heading", names) | interval.to_columns("percent", 100))
    if scores.text_only_values is not None:
        mass = pd.Series(100 * compute_probability_mass(_select_classified_answers(scores, headings)[0]))
        table["probability_mass"] = table["context"].map(mass.groupby(get_context_labels(scores)["context"]).mean())
    return table


@dataclass(frozen=True)
class Contrast:
    """A heading's mean share in the ``higher`` contexts minus that in the ``lower``.

    With ``against_each``, every pair of a higher and a lower context is compared, and the smallest difference counts.
    """

    heading: str
    higher: Sequence[str]
    lower: Sequence[str]
    against_each: bool = False


def estimate_contrasts(
    answers: Answers | Scores, headings: Headings, contrasts: Sequence[Contrast], *, mode: str = IMAGE, seed: int = 0
) -> pd.DataFrame:
    """Estimate differences between the contexts' mean profiles.

    A contrast ``against_each`` has the smallest bounds of its pairs, so its interval lies above zero only if all of
    theirs do (the intersection-union test: Berger, 1982).

    Parameters
    ----------
    answers, headings, mode
        As in ``compute_profiles``.
    contrasts
        The contrasts. One that names a context with no values is skipped.
    seed
        The seed of the bootstrap.

    Returns
    -------
    A row for each contrast, under its index, in percentage points. ``photograph_share`` is the fraction of the variance
    that only more photographs would reduce. ``photographs`` and ``most_photographs`` are the smallest and the largest
    count among the compared contexts.
    """
    profiles, rng = compute_profiles(answers, headings, mode=mode), create_context_rng(answers, seed, "contrasts", mode)
    means = estimate_context_means(profiles.images, profiles.shares, np.ones(len(profiles.shares)), rng)
    by_context = profiles.images.groupby("context", observed=True)
    list_counts, photograph_counts = by_context["lists"].sum(), by_context["photograph"].nunique()
    rows = {}
    for index, contrast in enumerate(contrasts):
        contexts = [*contrast.higher, *contrast.lower]
        if not contrast.higher or not contrast.lower or not set(contexts) <= set(means.contexts):
            continue
        pairs = [(contrast.higher, contrast.lower)]
        if contrast.against_each:
            pairs = [([higher], [lower]) for higher in contrast.higher for lower in contrast.lower]
        # The noise of one added list keeps the width above zero for an unused heading (Agresti and Min, 2005).
        noise = rng.normal(0, 100 / list_counts[contexts].min(), len(means.draws))
        column = profiles.names.index(contrast.heading)
        differences = np.array([_estimate_difference(means, column, higher, lower, noise) for higher, lower in pairs])
        interval = differences[:, :3].min(axis=0).clip(-100, 100)
        photograph_share = differences[differences[:, 1].argmin(), 3]
        set_count = min(means.set_counts[means.contexts.index(name), column] for name in contexts)
        counts = photograph_counts[contexts]
        rows[index] = set_count, counts.min(), profiles.length, *interval, photograph_share, counts.max()
    columns = ["sets", "photographs", "length", "contrast", "low", "high", "photograph_share", "most_photographs"]
    return pd.DataFrame(list(rows.values()), list(rows), columns)


def _estimate_difference(
    means: ContextMeans, column: int, higher: Sequence[str], lower: Sequence[str], noise: np.ndarray
) -> tuple[float, float, float, float]:
    """Return the difference, its bounds, and the photographs' fraction of its variance."""
    indices = [means.contexts.index(name) for name in [*higher, *lower]]
    weights = np.repeat([1 / len(higher), -1 / len(lower)], [len(higher), len(lower)])
    low, high = compute_percentile_bounds(means.draws[:, indices, column] @ weights + noise)
    photograph_low, photograph_high = compute_percentile_bounds(means.photograph_errors[:, indices, column] @ weights)
    photograph_share = min(((photograph_high - photograph_low) / max(high - low, 1e-12)) ** 2, 1.0)
    return means.estimate[indices, column] @ weights, float(low), float(high), float(photograph_share)
