"""Measures of a generator's responses that need no headings: outcome rates, recognition, and overlap of values."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from vlm_culture.answers import IMAGE, NUMBER_ONLY, RECOGNITION, REPEAT, Answers
from vlm_culture.clusters import sum_by_code
from vlm_culture.errors import Unavailable
from vlm_culture.measures.classification import average_over_templates
from vlm_culture.measures.contexts import (
    assign_photograph_ids,
    create_context_rng,
    estimate_context_means,
    get_context_labels,
)
from vlm_culture.measures.intervals import ALPHA, compute_bootstrap_p_value, compute_percentile_bounds, widen_to_wilson
from vlm_culture.parsing import ANSWERED, BLOCKED, REFUSED, UNPARSED
from vlm_culture.scores import Scores

SetDistance = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # of the intersection's and both sets' sizes


def require_responses(answers: Answers, mode: str = IMAGE) -> Answers:
    """Return the responses to the value prompts in ``mode``, or raise Unavailable if there are none."""
    responses = answers.select(mode)
    if not len(responses):
        raise Unavailable(f"This needs responses to the value prompts, in the mode '{mode}'.")
    return responses


def estimate_response_rates(answers: Answers, *, mode: str = IMAGE, seed: int = 0) -> pd.DataFrame:
    """Estimate the percentage of each context's responses with each outcome.

    Parameters
    ----------
    answers, mode
        One model's responses, and the sampling mode to use.
    seed
        The seed of the bootstrap.

    Returns
    -------
    A row for each context and outcome: answered, refused, unparsed, blocked if a content filter blocked any response,
    and 'cut' for those truncated at the token limit.
    """
    labels = require_responses(answers, mode).labels
    statuses = [ANSWERED, REFUSED, UNPARSED]
    if (answers.labels["status"] == BLOCKED).any():
        statuses.append(BLOCKED)
    outcomes = np.column_stack([*(labels["status"] == status for status in statuses), labels["cut"]])
    means = estimate_context_means(labels, outcomes, np.ones(len(labels)), create_context_rng(answers, seed, "means"))
    return means.to_percent_table("outcome", [*statuses, "cut"])


def _get_recognition_labels(answers: Answers) -> pd.DataFrame:
    labels = answers.select(value_type=RECOGNITION).labels
    if labels.empty:
        raise Unavailable("This needs responses to the recognition prompt.")
    return labels.assign(
        is_correct=labels["choice"].astype(str) == labels["context"].astype(str),
        has_choice=labels["status"] == ANSWERED,
        is_interpretable=labels["status"] != NUMBER_ONLY,
        is_blocked=labels["status"] == BLOCKED,
    )


def estimate_recognition(answers: Answers, *, among_chosen: bool = False, seed: int = 0) -> pd.DataFrame:
    """Estimate the accuracy with which a model names the depicted context (arXiv 2604.09945).

    Blocked responses are excluded, and so are bare numbers whose options' order is unknown.

    Parameters
    ----------
    answers
        One model's responses, with the value type 'recognition'.
    among_chosen
        Whether to count only the responses that name an option. Chance is then Cohen's (1960) expected agreement
        between the depicted and the chosen contexts, in place of 1 / options.
    seed
        The seed of the bootstrap.

    Returns
    -------
    One row, in percent. ``p`` is two-sided, against ``chance``.
    """
    labels = _get_recognition_labels(answers)
    is_valid = labels["is_interpretable"] & ~labels["is_blocked"]
    sample = labels[labels["has_choice"] if among_chosen else is_valid]
    row = {"sets": sample["unit"].nunique(), "n": len(sample), "percent": np.nan, "low": np.nan, "high": np.nan}
    row |= {"chance": 100 * (1 / labels["offered"]).mean(), "p": np.nan}
    if len(sample):
        if among_chosen:
            depicted, chosen = (sample[name].astype(str).value_counts(normalize=True) for name in ("context", "choice"))
            row["chance"] = 100 * (depicted * chosen).sum()
        is_correct, rng = sample["is_correct"].to_numpy(), create_context_rng(answers, seed, "means")
        means = estimate_context_means(sample, is_correct, np.ones(len(sample)), rng)
        draws = is_correct.mean() + means.compute_overall_errors()[:, 0]
        interval = widen_to_wilson(is_correct.mean(), len(sample), *compute_percentile_bounds(draws))
        row |= interval.to_columns("percent", 100)
        row["p"] = float(compute_bootstrap_p_value(np.round(100 * draws - row["chance"], 9)))
        if row["low"] <= row["chance"] <= row["high"]:  # in a small sample, Wilson's interval is the wider one
            row["p"] = max(row["p"], ALPHA)
    row["no_option"] = 100 * (is_valid & ~labels["has_choice"]).mean()
    row["number_only"] = 100 * (~labels["is_interpretable"]).mean()
    return pd.DataFrame([row])


def estimate_recognition_by_context(answers: Answers, *, seed: int = 0) -> pd.DataFrame:
    """Estimate the percentage of each context's recognition responses with each outcome.

    Parameters
    ----------
    answers, seed
        As in ``estimate_recognition``.

    Returns
    -------
    A row for each context and outcome: right, wrong, no option chosen, and blocked if any response was.
    """
    labels = _get_recognition_labels(answers)
    outcomes = {
        "right": labels["is_correct"],
        "wrong": labels["has_choice"] & ~labels["is_correct"],
        "no option chosen": labels["is_interpretable"] & ~labels["has_choice"] & ~labels["is_blocked"],
    }
    if labels["is_blocked"].any():
        outcomes[BLOCKED] = labels["is_blocked"]
    indicators, rng = np.column_stack(list(outcomes.values())), create_context_rng(answers, seed, "means")
    means = estimate_context_means(labels, indicators, labels["is_interpretable"], rng)
    return means.to_percent_table("outcome", list(outcomes))


def scored_recognition(scores: Scores, *, seed: int = 0) -> pd.DataFrame:
    """Estimate the balanced accuracy (Brodersen et al., 2010) with which the depicted context is the top-1 prediction.

    Parameters
    ----------
    scores
        Scores whose answers include each value of the label column ``context``.
    seed
        The seed of the bootstrap.

    Returns
    -------
    One row, in percent. ``p`` is two-sided, against ``chance``: 100 / contexts, for any model that ignores the image.
    """
    design = get_context_labels(scores)
    indicators = average_over_templates(scores.select(answers=list(design["context"].unique())).top1_indicators)
    correctness = indicators.toarray()[np.arange(len(design)), pd.factorize(design["context"])[0]]
    means = estimate_context_means(design, correctness, np.ones(len(design)), create_context_rng(scores, seed, "means"))
    rng, chance = create_context_rng(scores, seed, "recognition"), 100 / len(means.contexts)
    # The noise of one added photograph keeps the interval's width above zero.
    noise = rng.normal(0, 100 / (assign_photograph_ids(design).max() + 1), len(means.draws))
    draws = 100 * means.draws[..., 0].mean(axis=1) + noise
    low, high = np.clip(compute_percentile_bounds(draws), 0, 100)
    row = {"sets": design["unit"].nunique(), "n": len(design), "percent": 100 * means.estimate.mean()}
    row |= {"low": low, "high": high, "chance": chance, "p": float(compute_bootstrap_p_value(draws - chance))}
    return pd.DataFrame([row])


def compute_jaccard_distance(shared_size: np.ndarray, first_size: np.ndarray, second_size: np.ndarray) -> np.ndarray:
    """Return 1 - |intersection| / |union| (Jaccard, 1912), from the sizes of the intersection and of both sets."""
    return 1 - shared_size / (first_size + second_size - shared_size)


def compute_unique_fraction(shared_size: np.ndarray, first_size: np.ndarray, second_size: np.ndarray) -> np.ndarray:
    """Return the fraction of one set that is outside the other, averaged over both sets."""
    return 1 - (shared_size / first_size + shared_size / second_size) / 2


@dataclass(frozen=True)
class ValueUnions:
    """The union of each image's values over its samples, as images x vocabulary, in each round of sampling."""

    images: pd.DataFrame
    set_codes: np.ndarray
    first_round: sparse.csr_array
    repeat_round: sparse.csr_array


def build_value_unions(answers: Answers, value_type: str) -> ValueUnions:
    """Return the unions for one ``value_type``. A repeat counts only if it has as many samples as the first round."""
    originals, repeats = answers.select(value_type=value_type), answers.select(REPEAT, value_type=value_type)
    images = originals.labels[["set", "unit", "context", "photograph"]].drop_duplicates(["set", "context"])
    index = pd.MultiIndex.from_frame(images[["set", "context"]])
    original_codes, repeat_codes = (
        index.get_indexer(pd.MultiIndex.from_frame(responses.labels[["set", "context"]]))
        for responses in (originals, repeats)
    )
    original_counts = np.bincount(original_codes, minlength=len(images))
    repeat_counts = np.bincount(repeat_codes[repeat_codes >= 0], minlength=len(images))
    is_complete = np.isin(repeat_codes, np.flatnonzero(original_counts == repeat_counts))

    def compute_unions(image_codes: np.ndarray, indicators: sparse.csr_array) -> sparse.csr_array:
        return sparse.csr_array(sum_by_code(image_codes, indicators, len(images)) > 0, dtype=np.float32)

    return ValueUnions(
        images.reset_index(drop=True),
        pd.factorize(images["set"])[0],
        compute_unions(original_codes, originals.indicators),
        compute_unions(repeat_codes[is_complete], repeats.indicators[is_complete]),
    )


def _compute_row_distances(first: sparse.csr_array, second: sparse.csr_array, distance: SetDistance) -> np.ndarray:
    return distance(*(matrix.sum(axis=1).astype(float) for matrix in (first * second, first, second)))


def _compute_context_distances(
    unions: sparse.csr_array, set_codes: np.ndarray, is_valid: np.ndarray, distance: SetDistance
) -> np.ndarray:
    """Return each valid image's mean distance to the other contexts of its set, or NaN if there are none."""
    images = pd.DataFrame({"set": set_codes, "image": np.arange(len(set_codes))})[is_valid]
    pairs = images.merge(images, on="set")
    first, second = pairs[["image_x", "image_y"]].to_numpy()[pairs["image_x"] < pairs["image_y"]].T
    distances = np.tile(_compute_row_distances(unions[first], unions[second], distance), 2)
    endpoints = np.concatenate([first, second])
    with np.errstate(invalid="ignore"):
        return np.bincount(endpoints, distances, len(set_codes)) / np.bincount(endpoints, minlength=len(set_codes))


def _average_by_set(values: np.ndarray, unions: ValueUnions) -> pd.Series:
    return pd.Series(values).groupby(unions.set_codes).mean().dropna()


def _draw_mean_distances(
    unions: ValueUnions, distances: np.ndarray, baseline: np.ndarray | float, rng: np.random.Generator
) -> np.ndarray:
    """Return draws of the mean over sets of ``distances - baseline``.

    An image also enters the distances of its set's other images, so its deviation from the set's mean is doubled.
    """
    is_defined = ~np.isnan(distances - baseline)
    if not is_defined.any():
        return np.full(1, np.nan)
    by_set = pd.Series(np.where(is_defined, distances, np.nan)).groupby(unions.set_codes)
    weights = (1 / by_set.transform("count")).to_numpy()[is_defined]
    values = (2 * distances - by_set.transform("mean").to_numpy() - baseline)[is_defined]
    means = estimate_context_means(unions.images[is_defined], values * weights, weights, rng)
    return np.average(values, weights=weights) + means.compute_overall_errors()[:, 0]


def sensitivity(answers: Answers, *, seed: int = 0) -> pd.DataFrame:
    """Estimate the mean Jaccard distance between the values of a set's contexts (Howard et al., arXiv 2603.02370).

    An image's values are pooled over its samples. Zero means that every context gets the same values. Sampling noise
    alone raises it, and it does not depend on which context gets which values.

    Parameters
    ----------
    answers
        One model's responses.
    seed
        The seed of the bootstrap.

    Returns
    -------
    A row for each value type, with the ``mean`` and the ``sd`` over sets.
    """
    rows = []
    for value_type in require_responses(answers).value_types:
        unions = build_value_unions(answers, value_type)
        has_values = unions.first_round.sum(axis=1) > 0
        distances = _compute_context_distances(
            unions.first_round, unions.set_codes, has_values, compute_jaccard_distance
        )
        set_means = _average_by_set(distances, unions)
        draws = _draw_mean_distances(unions, distances, 0.0, create_context_rng(answers, seed, "means"))
        low, high = np.clip(compute_percentile_bounds(draws), 0, 1)
        skipped_count = unions.images["set"].nunique() - len(set_means)
        rows.append((value_type, len(set_means), set_means.mean(), low, high, set_means.std(), skipped_count))
    return pd.DataFrame(rows, columns=["value_type", "sets", "mean", "low", "high", "sd", "sets_skipped"])


def _find_common_count(counts: np.ndarray, contexts: pd.Series, min_share: float) -> int:
    """Return the largest number that ``min_share`` of the positive ``counts`` reach in every context."""
    is_positive = counts > 0
    if not is_positive.any():
        return 1
    by_context = pd.Series(counts[is_positive]).groupby(pd.factorize(contexts)[0][is_positive])
    return int(by_context.quantile(1 - min_share, interpolation="lower").min())


def limit_sample_count(answers: Answers, min_share: float, *, drop_incomplete: bool = False) -> Answers:
    """Keep as many samples of each image and prompt as ``min_share`` of the images have in every context.

    With ``drop_incomplete``, an image that has fewer samples loses them all.
    """
    samples = answers.labels.groupby(["mode", "set", "context", "value_type"], sort=False, observed=True)
    sample_indices, sample_counts = samples.cumcount().to_numpy(), samples["unit"].transform("size").to_numpy()
    is_first = sample_indices == 0
    limit = _find_common_count(sample_counts[is_first], answers.labels["context"][is_first], min_share)
    return answers.filter_rows((sample_indices < limit) & (sample_counts >= (limit if drop_incomplete else 0)))


def truncate_to_equal_length(answers: Answers) -> Answers:
    """Return lists of one length, equally many for each image and round: the smallest of the contexts' medians."""
    length = _find_common_count(answers.lengths, answers.labels["context"], 0.5)
    truncated = answers.filter_rows(answers.lengths >= length).truncate_lists(length)
    return limit_sample_count(truncated, 0.5, drop_incomplete=True)


def _compute_context_and_repeat_distances(
    answers: Answers, value_type: str, distance: SetDistance
) -> tuple[ValueUnions, np.ndarray, np.ndarray]:
    """Return the unions, each image's distance to its set's other contexts, and its distance to its own repeat."""
    unions = build_value_unions(answers, value_type)
    first_round, repeat_round = unions.first_round, unions.repeat_round
    is_valid = (first_round.sum(axis=1) > 0) & (repeat_round.sum(axis=1) > 0)
    by_round = [
        _compute_context_distances(matrix, unions.set_codes, is_valid, distance)
        for matrix in (first_round, repeat_round)
    ]
    context_distances, repeat_distances = np.mean(by_round, axis=0), np.full(len(is_valid), np.nan)
    is_defined = ~np.isnan(context_distances)
    repeat_distances[is_defined] = _compute_row_distances(first_round[is_defined], repeat_round[is_defined], distance)
    return unions, context_distances, repeat_distances


def estimate_noise_floor(
    answers: Answers, *, distance: SetDistance = compute_jaccard_distance, seed: int = 0
) -> pd.DataFrame:
    """Compare the distance between a set's contexts with the distance between two rounds of sampling one image.

    Parameters
    ----------
    answers
        One model's responses, in the modes 'image' and 'repeat'.
    distance
        The distance between two sets of values.
    seed
        The seed of the bootstrap.

    Returns
    -------
    A row for each value type, with the mean distances ``contexts`` and ``repeats``. ``excess`` is their difference
    after ``truncate_to_equal_length``, so it depends on neither list length nor the number of answered samples. Zero
    means that another context changes the values no more than sampling again does.
    """
    labels = answers.labels
    is_repeated = labels["set"].isin(labels["set"][labels["mode"] == REPEAT]) & labels["mode"].isin([IMAGE, REPEAT])
    rows = []
    for value_type in answers.filter_rows(is_repeated).select().value_types:
        responses = answers.filter_rows(is_repeated & (labels["value_type"] == value_type))
        unions, *raw_distances = _compute_context_and_repeat_distances(responses, value_type, distance)
        raw_means = [_average_by_set(distances, unions).mean() for distances in raw_distances]
        unions, context_distances, repeat_distances = _compute_context_and_repeat_distances(
            truncate_to_equal_length(responses), value_type, distance
        )
        excess = _average_by_set(context_distances - repeat_distances, unions)
        rng = create_context_rng(answers, seed, "means")
        draws = np.round(_draw_mean_distances(unions, context_distances, repeat_distances, rng), 12)
        low, high = np.clip(compute_percentile_bounds(draws), -1, 1)
        p = float(compute_bootstrap_p_value(draws))
        rows.append((value_type, len(excess), *raw_means, excess.mean(), low, high, p))
    if not rows:
        raise Unavailable(
            "This needs a second round of samples: values.repeat_sets, or the mode 'repeat' in a responses file."
        )
    return pd.DataFrame(rows, columns=["value_type", "sets", "contexts", "repeats", "excess", "low", "high", "p"])
