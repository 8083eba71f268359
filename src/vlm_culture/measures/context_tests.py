"""Permutation tests of the context shift: whether values depend on the context, on race as well, or on a control."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from vlm_culture.answers import Answers
from vlm_culture.clusters import assign_cluster_ids, average_by_code, find_first_indices, renumber_codes, sum_by_code
from vlm_culture.errors import StudyError, Unavailable
from vlm_culture.measures.contexts import create_context_rng, fit_two_way_effects, get_context_labels
from vlm_culture.measures.headings import Headings, Profiles, compute_profiles
from vlm_culture.measures.intervals import (
    ALPHA,
    compute_bootstrap_p_value,
    compute_critical_value,
    compute_percentile_bounds,
)
from vlm_culture.measures.resampling import (
    DRAW_COUNT,
    compute_jackknife_covariance,
    compute_permutation_p_value,
    draw_normal_errors,
    iterate_one_hot_permutations,
    scale_to_student_t,
)
from vlm_culture.scores import Scores

ORIGINAL, CONTROL, DIFFERENCE = "original", "control", "difference"
_NOT_ESTIMABLE = {"shift": np.nan, "low": np.nan, "high": np.nan, "p": np.nan}
_MIN_JACKKNIFE_DEGREES_OF_FREEDOM = 2  # the jackknife deletes one photograph, and the shift needs one more


def context_test(answers: Answers | Scores, headings: Headings | None = None, *, seed: int = 0) -> pd.DataFrame:
    """Test whether photographs of one context get more similar values than photographs of different contexts.

    Each photograph has the mean of its images' profiles, minus the effects of their sets.

        shift² = the mean over pairs of contexts of half the squared distance between their shares

    It is estimated from products of different photographs only (Chen and Qin, 2010), so noise does not bias it.
    Moving 8 percentage points from one heading to another puts two contexts 8 apart. The test permutes context labels
    across the photographs that share sets, and is studentized (Chung and Romano, 2013), so variances may be unequal.
    Where photographs are reused in different combinations, the sets' effects are fitted with error, and both p and the
    shift are conservative.

    Parameters
    ----------
    answers
        One model's responses, or its scores with the label column ``context``.
    headings
        Each value's heading. By default, the shares are those of the values themselves.
    seed
        The seed of the permutations.

    Returns
    -------
    One row, with ``shift`` in percentage points and its one-sided ``p``. Zero means no dependence on the context.
    """
    profiles = compute_profiles(answers, headings)
    shares, context_codes, blocks = aggregate_by_photograph(profiles)
    images = profiles.images
    row = {"sets": images["unit"].nunique(), "photographs": images["photograph"].nunique(), "length": profiles.length}
    sizes = np.bincount(context_codes)
    context_count, degrees_of_freedom = len(sizes), len(shares) - len(sizes)
    if degrees_of_freedom < 1 or row["sets"] < 2:
        return pd.DataFrame([row | _NOT_ESTIMABLE])

    centered = (shares - average_by_code(blocks, shares)[blocks]).astype(np.float32)
    features = np.column_stack([centered, (centered**2).sum(axis=1)])
    batches = iterate_one_hot_permutations(context_codes, blocks, create_context_rng(answers, seed, "context test"))
    totals = np.concatenate([membership @ features for membership in batches]).astype(float)
    sums, squares = totals[..., :-1], totals[..., -1]
    scale = context_count / (context_count - 1) / degrees_of_freedom
    cross_products = scale * (((sums**2).sum(axis=-1) - squares) / sizes).sum(axis=1)
    standard_errors = np.sqrt(((squares / sizes) ** 2 * (1 - 1 / sizes)).sum(axis=1))
    squared_shifts = cross_products - cross_products[1:].mean()
    statistics = np.round(squared_shifts, 3) / np.maximum(standard_errors, 1e-9)
    errors = sums[1:] * np.sqrt(scale / sizes)[:, None]
    shift = _summarize_shift(squared_shifts, errors, statistics, degrees_of_freedom, images["lists"].sum())
    return pd.DataFrame([row | shift])


def aggregate_by_photograph(profiles: Profiles) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each photograph's adjusted shares, context code and block, for the blocks that have several contexts.

    A block is a connected component of the photographs that share a set.
    """
    cluster_ids, photograph_ids = (renumber_codes(profiles.images[name].to_numpy()) for name in ("unit", "photograph"))
    first_indices = find_first_indices(photograph_ids)
    context_codes = pd.factorize(profiles.images["context"])[0][first_indices]
    blocks = assign_cluster_ids(pd.DataFrame({"set": cluster_ids, "image": photograph_ids}))[first_indices]
    shares = fit_two_way_effects(profiles.shares, cluster_ids, photograph_ids)[0]
    is_compared = pd.Series(context_codes).groupby(blocks).transform("nunique").to_numpy() > 1
    return shares[is_compared], renumber_codes(context_codes[is_compared]), renumber_codes(blocks[is_compared])


def _summarize_shift(
    squared_shifts: np.ndarray, errors: np.ndarray, statistics: np.ndarray, degrees_of_freedom: int, list_count: float
) -> dict[str, float]:
    """Return the shift, its bounds and p. Element 0 of ``squared_shifts`` and ``statistics`` is the observed one.

    The variance of a squared shift s is at most v + 4 s w, where v is its variance over the permutations, and w is the
    largest eigenvalue of the second moment of their ``errors``. The bounds invert the t test, as in a score interval.
    """
    p = compute_permutation_p_value(statistics, statistics[0])
    errors = errors.reshape(len(errors), -1)
    gram_matrix = errors.T @ errors if errors.shape[1] < len(errors) else errors @ errors.T
    max_eigenvalue = np.linalg.eigvalsh(gram_matrix)[-1] / len(errors)
    t, estimate = compute_critical_value(degrees_of_freedom), max(squared_shifts[0], 0)
    center = estimate + 2 * t**2 * max_eigenvalue
    margin = np.sqrt(max(center**2 - estimate**2 + t**2 * squared_shifts[1:].var(), 0))
    low = np.sqrt(max(center - margin, 0)) if p < ALPHA else 0.0
    high = max(np.sqrt(center + margin), 300 / list_count)  # the rule of three, for identical lists
    return {"shift": min(np.sqrt(estimate), 100.0), "low": min(low, 100.0), "high": min(high, 100.0), "p": p}


def race_interaction(answers: Answers | Scores, headings: Headings | None = None, *, seed: int = 0) -> pd.DataFrame:
    """Test whether the context's effect on the values differs by the depicted person's race.

    The test uses the residuals of the profiles after fitting sets and photographs. For a race and a context, d is the
    race's mean residual minus that of the other races with the same photographs. For C contexts:

        shift² = the mean over races and contexts of |d|² x C / (C - 1), minus its mean under permutation

    This is the distance of ``context_test``, between one race's contexts and the others'. Race labels are permuted
    across whole sets (Freedman and Lane, 1983), within matched sets where the design has them, and the statistic is
    studentized.

    Parameters
    ----------
    answers, headings, seed
        As in ``context_test``. Only the sets with exactly one ``race`` label are used.

    Returns
    -------
    One row, with ``shift`` in percentage points and its one-sided ``p``. Zero means no interaction.
    """
    profiles = compute_profiles(_select_single_race_sets(answers), headings)
    images = profiles.images
    set_codes, context_codes = pd.factorize(images["unit"])[0], pd.factorize(images["context"])[0]
    race_codes = pd.factorize(images["race"])[0][find_first_indices(set_codes)]
    set_count, race_count, context_count = len(race_codes), race_codes.max() + 1, context_codes.max() + 1
    row = {"races": race_count, "sets": set_count, "fewest_sets": np.bincount(race_codes).min()}
    row["length"] = profiles.length
    if race_count < 2 or context_count < 2 or set_count - race_count < 1:
        return pd.DataFrame([row | _NOT_ESTIMABLE])

    # A reused photograph is a stratum. Those that are used once count as noise, and form one stratum in each context.
    is_reused = images.groupby("photograph")["unit"].transform("size").to_numpy() > 1
    strata = renumber_codes(np.where(is_reused, context_count + images["photograph"], context_codes))
    residuals = fit_two_way_effects(profiles.shares, set_codes, strata)[1]
    set_residuals = sum_by_code(set_codes * context_count + context_codes, residuals, set_count * context_count)
    image_counts, squared_residuals = np.zeros((2, set_count, strata.max() + 1))
    np.add.at(image_counts, (set_codes, strata), 1)
    np.add.at(squared_residuals, (set_codes, strata), (residuals**2).sum(axis=1))
    stratum_contexts = np.zeros((strata.max() + 1, context_count))
    stratum_contexts[strata, context_codes] = 1

    rng, batches = create_context_rng(answers, seed, "race interaction"), []
    shape, stratum_sizes = (-1, race_count, context_count), image_counts.sum(axis=0)
    for membership in iterate_one_hot_permutations(race_codes, _assign_matched_blocks(image_counts, race_codes), rng):
        membership = membership.reshape(-1, set_count).astype(float)
        shares = membership @ image_counts / stratum_sizes  # the race's share of each stratum's images
        squares = (1 - 2 * shares) * (membership @ squared_residuals) + shares**2 * squared_residuals.sum(axis=0)
        batch_sums = (membership @ set_residuals.reshape(set_count, -1)).reshape(*shape, residuals.shape[1])
        batch_information = ((shares * (1 - shares) * stratum_sizes) @ stratum_contexts).reshape(shape)
        batches.append((batch_sums, batch_information, (squares @ stratum_contexts).reshape(shape)))
    sums, information, variances = map(np.concatenate, zip(*batches, strict=True))
    if information[0].max() < 1e-9:  # no two races share a photograph
        return pd.DataFrame([row | _NOT_ESTIMABLE])

    statistics = ((sums**2).sum(axis=-1) / np.maximum(variances, 1e-6)).sum(axis=(1, 2))
    # Races and contexts are weighted by their information, so that a race with two sets cannot dominate.
    scale = context_count / (context_count - 1) / np.maximum(information.sum(axis=(1, 2), keepdims=True), 1e-9)
    differences = sums * np.sqrt(scale / np.maximum(information, 1e-9))[..., None]
    squared_shifts = (differences**2).sum(axis=(1, 2, 3))
    squared_shifts -= squared_shifts[1:].mean()
    shift = _summarize_shift(squared_shifts, differences[1:], statistics, set_count - race_count, images["lists"].sum())
    return pd.DataFrame([row | shift])


def _select_single_race_sets(answers: Answers | Scores) -> Answers | Scores:
    labels = get_context_labels(answers) if isinstance(answers, Scores) else answers.select().labels
    mask = labels.groupby("unit")["race"].transform("nunique").eq(1) & (labels["race"] != "")
    if labels["race"][mask].nunique() < 2:
        raise Unavailable("This needs the depicted person's race, with at least two races.")
    return answers.select(images=mask) if isinstance(answers, Scores) else answers.select().filter_rows(mask)


def _assign_matched_blocks(image_counts: np.ndarray, race_codes: np.ndarray) -> np.ndarray:
    """Return a block for the sets with identical photographs, or a single block unless each has two races."""
    blocks = np.unique(image_counts, axis=0, return_inverse=True)[1]
    return blocks if (pd.Series(race_codes).groupby(blocks).nunique() > 1).all() else np.zeros(len(race_codes), int)


def compare_context_shifts(
    scores: Scores,
    control: Scores,
    headings: Headings | None = None,
    *,
    on: Sequence[str] = ("context", "photograph"),
    seed: int = 0,
) -> pd.DataFrame:
    """Estimate the context shift of ``scores``, that of ``control``, and their paired difference.

    Each row of ``scores`` is paired with the row of ``control`` that has the same labels ``on``, and unpaired rows
    are dropped. Both conditions then have one design, so ``context_test`` gives each shift with the same estimator.
    The covariance of the two squared shifts is a jackknife's over photographs, stratified by context. The difference's
    interval and two-sided p come from multivariate t draws with that covariance.

    Parameters
    ----------
    scores, control
        Scores of the same answers. ``control`` has at most one row for each combination of ``on``.
    headings
        Each answer's heading. By default, the shift is that of the answers' own shares.
    on
        The label columns that pair the rows.
    seed
        The seed of the permutations and the draws.

    Returns
    -------
    A row for each ``quantity``: 'original', 'control' and 'difference' (original minus control). ``estimate``,
    ``low`` and ``high`` are in percentage points.
    """
    conditions = _pair_rows(scores, control, list(on))
    tests = pd.concat([context_test(condition, headings, seed=seed) for condition in conditions], ignore_index=True)
    shifts = tests["shift"].to_numpy()
    draws = _draw_differences(conditions, shifts, headings, create_context_rng(scores, seed, "shift difference"))
    low, high = np.clip(compute_percentile_bounds(draws), -100, 100)
    columns = {
        "quantity": [ORIGINAL, CONTROL, DIFFERENCE],
        "contexts": conditions[0].labels["context"].nunique(),
        "photographs": tests["photographs"][0],
        "estimate": [*shifts, shifts[0] - shifts[1]],
        "low": [*tests["low"], low],
        "high": [*tests["high"], high],
        "p": [*tests["p"], float(compute_bootstrap_p_value(draws))],
    }
    return pd.DataFrame(columns)


def _pair_rows(scores: Scores, control: Scores, on: list[str]) -> tuple[Scores, Scores]:
    """Return the paired rows of ``scores``, and the matching values of ``control`` under the same labels."""
    if missing := [column for column in on if column not in scores.labels or column not in control.labels]:
        raise StudyError(f"`on` names the label column '{missing[0]}', which `scores` and `control` must both have.")
    keys, control_keys = (pd.MultiIndex.from_frame(condition.labels[on].astype(str)) for condition in (scores, control))
    if control_keys.has_duplicates:
        raise StudyError(f"`control` must have at most one row for each combination of {on}.")
    control_indices = control_keys.get_indexer(keys)
    is_paired = control_indices >= 0
    if not is_paired.any():
        raise Unavailable(f"No row of `scores` has a row of `control` with the same {on}.")
    paired = scores.select(images=is_paired)
    values = control.select(answers=scores.answers).values[control_indices[is_paired]]
    return paired, Scores(values, labels=paired.labels, answers=scores.answers, logit_scale=control.logit_scale)


def _draw_differences(
    conditions: tuple[Scores, Scores], shifts: np.ndarray, headings: Headings | None, rng: np.random.Generator
) -> np.ndarray:
    """Return draws of the first shift minus the second. They are NaN where there are too few photographs."""
    shares, context_codes, blocks = aggregate_by_photograph(compute_profiles(conditions[0], headings))
    control_shares = aggregate_by_photograph(compute_profiles(conditions[1], headings))[0]
    degrees_of_freedom = len(context_codes) - len(set(context_codes))
    if np.isnan(shifts).any() or degrees_of_freedom < _MIN_JACKKNIFE_DEGREES_OF_FREEDOM:
        return np.full(DRAW_COUNT, np.nan)

    covariance = _compute_shift_covariance([shares, control_shares], context_codes, blocks)
    squares = shifts**2 + scale_to_student_t(draw_normal_errors(covariance, rng), degrees_of_freedom, rng)
    # A negative squared shift counts as zero. Where both are negative, signed roots keep their order: a point mass
    # at zero would count in both tails of p.
    are_both_negative = (squares < 0).all(axis=1, keepdims=True)
    roots = np.where(are_both_negative, -np.sqrt(np.abs(squares)), np.sqrt(np.maximum(squares, 0)))
    return roots[:, 0] - roots[:, 1]


def _compute_shift_covariance(
    conditions: list[np.ndarray], context_codes: np.ndarray, blocks: np.ndarray
) -> np.ndarray:
    """Return the jackknife covariance of the conditions' squared shifts, over photographs within each context."""
    covariance = np.zeros((len(conditions), len(conditions)))
    for stratum in np.flatnonzero(np.bincount(context_codes) > 1):
        replicates = []
        for index in np.flatnonzero(context_codes == stratum):
            mask = np.arange(len(context_codes)) != index
            design = context_codes[mask], renumber_codes(blocks[mask])
            replicates.append([_estimate_squared_shift(shares[mask], *design) for shares in conditions])
        covariance += compute_jackknife_covariance(replicates)
    return covariance


def _estimate_squared_shift(shares: np.ndarray, context_codes: np.ndarray, blocks: np.ndarray) -> float:
    """Return the squared shift of ``context_test``, with the mean over permutations in closed form."""
    centered = shares - average_by_code(blocks, shares)[blocks]
    squares = (centered**2).sum(axis=1)
    context_sizes, block_sizes = np.bincount(context_codes), np.bincount(blocks)
    cross_products = (sum_by_code(context_codes, centered) ** 2).sum(axis=1) - np.bincount(context_codes, squares)

    # Under permutation, two photographs of a block have this mean product, and two of different blocks have zero.
    mean_products = -np.bincount(blocks, squares) / np.maximum(block_sizes * (block_sizes - 1), 1)
    cell_sizes = np.zeros((len(context_sizes), len(block_sizes)))
    np.add.at(cell_sizes, (context_codes, blocks), 1)
    expected_products = (cell_sizes * (cell_sizes - 1)) @ mean_products

    context_count = len(context_sizes)
    scale = context_count / (context_count - 1) / (len(shares) - context_count)
    return scale * ((cross_products - expected_products) / context_sizes).sum()
