"""Estimates by context for a crossed design, in which both counterfactual sets and photographs are random samples.

A ``design`` is a table with the columns ``unit`` (the cluster id of a set), ``context`` and ``photograph``.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vlm_culture.answers import IMAGE, Answers
from vlm_culture.clusters import average_by_code, renumber_codes, sum_by_code
from vlm_culture.errors import Unavailable
from vlm_culture.measures.groups import get_label_column
from vlm_culture.measures.intervals import Interval, compute_percentile_bounds, compute_t_interval, widen_to_wilson
from vlm_culture.measures.resampling import (
    DRAW_COUNT,
    compute_jackknife_covariance,
    create_rng,
    draw_normal_errors,
    scale_to_student_t,
)
from vlm_culture.scores import Scores

NO_INTERVAL_NOTE = "an interval needs answers in two sets, and a context with two photographs"
_MAX_BOOTSTRAP_CLUSTER_COUNT = 200  # above this, the bootstrap's normal limit is used
_PHOTOGRAPH_ITERATION_COUNT, _MAX_BACKFITTING_ITERATION_COUNT = 10, 20


@dataclass(frozen=True)
class ContextMeans:
    """The means of several measures in each context, with draws from their sampling distribution.

    Attributes
    ----------
    contexts
        The contexts' names.
    estimate, counts, set_counts
        Contexts x measures: the means, their denominators, and the numbers of sets that contribute.
    draws
        Draws x contexts x measures.
    photograph_errors
        The component of the draws' error that more sets with the same photographs would not reduce.
    """

    contexts: list[str]
    estimate: np.ndarray
    draws: np.ndarray
    counts: np.ndarray
    set_counts: np.ndarray
    photograph_errors: np.ndarray

    def compute_interval(self) -> Interval:
        """Return the means with their percentile bounds, flattened in the order of ``create_key_columns``."""
        return Interval(self.estimate.ravel(), *map(np.ravel, compute_percentile_bounds(self.draws)))

    def create_key_columns(self, column: str, names: list[str]) -> dict[str, np.ndarray]:
        """Return the first columns of a table with a row for each context and measure. ``column`` has ``names``."""
        return {
            "context": np.repeat(self.contexts, len(names)),
            column: np.tile(names, len(self.contexts)),
            "sets": self.set_counts.ravel(),
        }

    def to_percent_table(self, column: str, names: list[str]) -> pd.DataFrame:
        """Return a row for each context and measure, for proportions. No interval is narrower than Wilson's."""
        proportions, low, high = self.compute_interval()
        interval = widen_to_wilson(proportions, self.counts.ravel(), low, high)
        sizes = {"n": self.counts.round().astype(int).ravel()}
        return pd.DataFrame(self.create_key_columns(column, names) | sizes | interval.to_columns("percent", 100))

    def compute_overall_errors(self) -> np.ndarray:
        """Return draws x measures: the error of the mean over all contexts."""
        weighted_errors = ((self.draws - self.estimate) * self.counts).sum(axis=1, where=self.counts > 0)
        return weighted_errors / np.where(self.counts.any(axis=0), self.counts.sum(axis=0), np.nan)


def create_context_rng(answers: Answers | Scores, seed: int, *key: object) -> np.random.Generator:
    """Create a generator that does not depend on the model, so that equal ``answers`` get equal intervals."""
    return create_rng(seed, answers.context_type if isinstance(answers, Answers) else "scored", *key)


def get_context_labels(scores: Scores) -> pd.DataFrame:
    """Return each image's ``unit``, ``context``, ``race`` and ``photograph``, as in ``Answers.labels``."""
    labels = scores.labels.reindex(columns=["race", "group", "photograph"]).astype("string").fillna("").astype(str)
    columns = {
        "unit": scores.units,
        "context": get_label_column(scores.labels, "context").astype(str),
        "race": labels["race" if "race" in scores.labels else "group"],
        "photograph": labels["photograph"],
    }
    return pd.DataFrame(columns)


def assign_photograph_ids(design: pd.DataFrame) -> np.ndarray:
    """Return each row's photograph id, from 0. A photograph has one context, and an unnamed one has one cluster."""
    context_codes, contexts = pd.factorize(design["context"])
    is_named = (design["photograph"] != "").to_numpy()
    codes = np.where(is_named, pd.factorize(design["photograph"])[0], len(design) + pd.factorize(design["unit"])[0])
    return pd.factorize(codes * len(contexts) + context_codes)[0]


def summarize_design(answers: Answers | Scores) -> pd.DataFrame:
    """Return each context's numbers of ``sets`` and ``photographs``. Sets that share an image count as one."""
    if isinstance(answers, Scores):
        design = get_context_labels(answers)
    else:
        design = answers.labels[answers.labels["mode"] == IMAGE]
    if design.empty:
        raise Unavailable("This needs responses to images.")
    by_context = design.assign(photograph=assign_photograph_ids(design)).groupby("context", sort=False, observed=True)
    counts = by_context.agg(sets=("unit", "nunique"), photographs=("photograph", "nunique")).reset_index()
    return counts.astype({"context": str})


def estimate_context_means(
    design: pd.DataFrame, totals: ArrayLike, counts: ArrayLike, rng: np.random.Generator
) -> ContextMeans:
    """Estimate sum(totals) / sum(counts) in each context.

    A draw is the estimate plus one error for each of the crossed random factors (Clark, 1973):

    - that of a bootstrap over the C clusters (Efron, 1979), times sqrt(C / chi²(C - 1)), which gives Student's t;
    - the mean of a new normal effect for each photograph of the context. The effects' variance is pooled across
      contexts, so a context with one photograph has an interval too.

    Parameters
    ----------
    design
        A row for each observation. An unnamed photograph counts as used once.
    totals, counts
        Observations x measures, or one value for each observation.
    rng
        The generator of the draws.

    Returns
    -------
    The means. Their draws are NaN with one cluster, and where no context has two photographs.
    """
    cluster_ids = pd.factorize(design["unit"])[0]
    context_codes, contexts = pd.factorize(design["context"])
    shape = cluster_ids.max() + 1, len(contexts)
    cell_codes = np.ravel_multi_index((cluster_ids, context_codes), shape)
    row_totals = np.asarray(totals, float).reshape(len(design), -1)
    row_counts = np.broadcast_to(np.asarray(counts, float).reshape(len(design), -1), row_totals.shape)
    sums = sum_by_code(cell_codes, row_totals, shape[0] * shape[1]).reshape(*shape, -1)
    sizes = sum_by_code(cell_codes, row_counts, shape[0] * shape[1]).reshape(*shape, -1)
    photograph_ids = np.full(shape, -1)
    photograph_ids[cluster_ids, context_codes] = assign_photograph_ids(design)

    with np.errstate(invalid="ignore", divide="ignore"):
        estimate = sums.sum(axis=0) / sizes.sum(axis=0)
        set_errors = _draw_set_errors(sums, sizes, estimate, rng)
        photograph_errors = _draw_photograph_errors(sums - np.nan_to_num(estimate) * sizes, sizes, photograph_ids, rng)
    set_counts = (sizes > 0).sum(axis=0)
    draws = np.where(set_counts > 1, estimate + set_errors + photograph_errors, np.nan)
    return ContextMeans(list(map(str, contexts)), estimate, draws, sizes.sum(axis=0), set_counts, photograph_errors)


def _draw_set_errors(sums: np.ndarray, sizes: np.ndarray, estimate: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return draws x contexts x measures, from ``sums`` and ``sizes`` as clusters x contexts x measures."""
    cluster_count = len(sums)
    if cluster_count <= _MAX_BOOTSTRAP_CLUSTER_COUNT:
        weights = rng.multinomial(cluster_count, np.full(cluster_count, 1 / cluster_count), DRAW_COUNT).astype(float)
        errors = np.tensordot(weights, sums, 1) / np.tensordot(weights, sizes, 1) - estimate
    else:
        influence = np.nan_to_num((sums - estimate * sizes) / sizes.sum(axis=0)).reshape(cluster_count, -1)
        errors = draw_normal_errors(influence.T @ influence, rng).reshape(DRAW_COUNT, *estimate.shape)
    degrees_of_freedom = max(cluster_count - 1, 1)
    bessel_factor = np.sqrt(cluster_count / degrees_of_freedom)
    return scale_to_student_t(np.nan_to_num(errors) * bessel_factor, degrees_of_freedom, rng)


def _draw_photograph_errors(
    residuals: np.ndarray, sizes: np.ndarray, photograph_ids: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return draws x contexts x measures. ``photograph_ids`` is clusters x contexts."""
    errors = np.zeros((DRAW_COUNT, *sizes.shape[1:]))
    is_observed = sizes.sum(axis=-1) > 0
    codes = renumber_codes(photograph_ids[is_observed])
    if codes.max(initial=-1) + 1 == len(codes):  # no photograph is reused, so the bootstrap over sets covers them
        return errors
    context_codes = np.zeros(codes.max() + 1, int)
    context_codes[codes] = np.nonzero(is_observed)[1]
    degrees_of_freedom = len(context_codes) - len(set(context_codes))
    if degrees_of_freedom < 1:
        return errors + np.nan

    shares = np.nan_to_num(sum_by_code(codes, sizes[is_observed]) / sizes.sum(axis=0)[context_codes])
    effects = _estimate_photograph_effects(residuals, sizes, is_observed, codes, shares, degrees_of_freedom)
    for context, squared_shares in enumerate(sum_by_code(context_codes, shares**2, sizes.shape[1])):
        new_effects = rng.standard_normal((DRAW_COUNT, len(effects))) @ effects / np.sqrt(len(effects))
        errors[:, context] = np.sqrt(squared_shares) * new_effects
    return scale_to_student_t(errors, degrees_of_freedom, rng)


def _estimate_photograph_effects(
    residuals: np.ndarray,
    sizes: np.ndarray,
    is_observed: np.ndarray,
    codes: np.ndarray,
    shares: np.ndarray,
    degrees_of_freedom: int,
) -> np.ndarray:
    """Return photographs x measures: the random effects, rescaled to their variance component.

    variance = (mean square between photographs - residual mean square) / k (Henderson, 1953), where k is the sum over
    photographs of size x (1 - share of its context), divided by ``degrees_of_freedom``.
    """
    weights = sum_by_code(codes, sizes[is_observed])
    effects, residual_mean_square = np.nan_to_num(sum_by_code(codes, residuals[is_observed]) / weights), 0.0
    residual_degrees = len(codes) - len(weights) - (len(residuals) - 1)
    if residual_degrees >= 1:  # otherwise all variance is attributed to the photographs, which is conservative
        cell_effects = np.zeros(residuals.shape)
        for _ in range(_PHOTOGRAPH_ITERATION_COUNT):  # weighted backfitting, which converges to least squares
            set_totals = (residuals - cell_effects * sizes).sum(axis=1, keepdims=True)
            set_effects = np.nan_to_num(set_totals / sizes.sum(axis=1, keepdims=True))
            effects = np.nan_to_num(sum_by_code(codes, (residuals - set_effects * sizes)[is_observed]) / weights)
            cell_effects[is_observed] = effects[codes]
        squares = np.nan_to_num((residuals - (set_effects + cell_effects) * sizes) ** 2 / sizes)
        residual_mean_square = squares[is_observed].sum(axis=0) / residual_degrees
    excess_mean_square = np.maximum((weights * effects**2).sum(axis=0) / degrees_of_freedom - residual_mean_square, 0)
    standard_deviation = np.sqrt(excess_mean_square * degrees_of_freedom / (weights * (1 - shares)).sum(axis=0))
    effects = effects - effects.mean(axis=0)
    return effects * np.nan_to_num(standard_deviation / effects.std(axis=0), posinf=0)


def fit_two_way_effects(
    values: np.ndarray, cluster_ids: np.ndarray, group_codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit additive effects of clusters and groups by backfitting. Return the groups' effects, and the residuals."""
    group_effects = average_by_code(group_codes, values)
    if len(group_effects) == len(values):
        return group_effects, values - group_effects[group_codes]
    for _ in range(_MAX_BACKFITTING_ITERATION_COUNT):
        cluster_effects = average_by_code(cluster_ids, values - group_effects[group_codes])[cluster_ids]
        group_effects, previous_effects = average_by_code(group_codes, values - cluster_effects), group_effects
        if np.allclose(group_effects, previous_effects):
            break
    return group_effects, values - cluster_effects - group_effects[group_codes]


def estimate_distinct_share(items: np.ndarray, is_positive: np.ndarray, *clusterings: np.ndarray) -> Interval:
    """Estimate the proportion of distinct items that are positive.

    The interval is the union of Wilson's with a delete-one-cluster jackknife t interval for each clustering. A
    bootstrap would be biased, since it loses the rare items.

    Parameters
    ----------
    items, is_positive
        For each occurrence, the item and whether it is positive.
    *clusterings
        Each occurrence's cluster id, for each random factor.

    Returns
    -------
    The proportion. Its bounds are NaN if some clustering has only one cluster.
    """
    distinct_items, first_indices, item_codes = np.unique(items, return_index=True, return_inverse=True)
    if not len(distinct_items):
        return Interval(np.nan, np.nan, np.nan)
    positives = is_positive[first_indices].astype(float)
    low = high = share = float(positives.mean())
    for cluster_ids in map(renumber_codes, clusterings):
        cluster_count = cluster_ids.max() + 1
        if cluster_count < 2:
            return Interval(share, np.nan, np.nan)
        first_clusters = cluster_ids[first_indices]
        is_exclusive = np.bincount(item_codes, cluster_ids != first_clusters[item_codes]) == 0  # occurs in one cluster
        removed_items = np.bincount(first_clusters[is_exclusive], minlength=cluster_count)
        removed_positives = np.bincount(first_clusters[is_exclusive], positives[is_exclusive], cluster_count)
        replicates = (positives.sum() - removed_positives) / (len(positives) - removed_items)
        jackknife = compute_t_interval(share, np.sqrt(compute_jackknife_covariance(replicates)), cluster_count - 1)
        low, high = np.minimum(low, jackknife.low), np.maximum(high, jackknife.high)
    return Interval(*map(float, widen_to_wilson(share, len(positives), low, high)))
