"""Rates of top-1 predictions by group: shares, outcomes, accuracy, and their paired differences."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from vlm_culture.errors import StudyError, Unavailable, suggest_name
from vlm_culture.measures.groups import GroupBy, Groups, build_groups, compute_stratum_weights, get_label_column
from vlm_culture.measures.intervals import (
    ALPHA,
    Interval,
    add_template_variance,
    compute_change_interval,
    compute_proportion_interval,
    subtract_intervals,
)
from vlm_culture.measures.probabilities import compute_probability_mass
from vlm_culture.parsing import ANSWERED, OUTCOMES
from vlm_culture.scores import Scores


def average_over_templates(indicators: Sequence[sparse.csr_array]) -> sparse.csr_array:
    """Return the elementwise mean of ``indicators``, which has one array for each template."""
    return sum(indicators[1:], indicators[0]) / len(indicators)


class Rate:
    """The weighted mean of each indicator column over some images, averaged over prompt templates.

    Parameters
    ----------
    indicators
        An images x columns array for each template, such as ``Scores.top1_indicators``.
    cluster_ids, weights
        A value for every image, and not only for ``rows``. By default, every weight is 1.
    rows
        The indices of the images.
    """

    def __init__(
        self,
        indicators: Sequence[sparse.csr_array],
        cluster_ids: np.ndarray,
        rows: np.ndarray,
        weights: np.ndarray | None = None,
    ) -> None:
        selected = [template[rows] for template in indicators]
        self.rows, self.cluster_ids = rows, cluster_ids[rows]
        self.weights = np.ones(len(rows)) if weights is None else weights[rows]
        self.by_image = average_over_templates(selected)
        self.by_template = np.array([self.weights @ template for template in selected]) / self.weights.sum()

    @property
    def estimate(self) -> np.ndarray:
        return self.by_template.mean(axis=0)

    def compute_image_interval(self, alpha: float = ALPHA) -> Interval:
        """Return the confidence interval over images, with the templates fixed."""
        return compute_proportion_interval(self.by_image, self.cluster_ids, self.weights, alpha)

    def compute_interval(self, alpha: float = ALPHA) -> Interval:
        """Return the confidence interval over images and templates."""
        return add_template_variance(self.compute_image_interval(alpha), self.by_template, alpha).clip(0, 1)


class GroupRates:
    """A ``Rate`` for each of ``groups``, after fairlearn's MetricFrame. Iterating yields each name and rate.

    The other parameters are those of ``Rate``. Images of weight zero are excluded.
    """

    def __init__(
        self,
        indicators: Sequence[sparse.csr_array],
        cluster_ids: np.ndarray,
        groups: Groups,
        weights: np.ndarray | None = None,
    ) -> None:
        self.groups, self._indicators, self._cluster_ids, self._weights = groups, indicators, cluster_ids, weights
        self.rates = [self._create_rate(rows) for _, rows in groups]

    def __iter__(self) -> Iterator[tuple[Any, Rate]]:
        return zip(self.groups.names, self.rates, strict=True)

    def compute_complement(self, rate: Rate) -> Rate:
        """Return the rate of the labelled images outside the group of ``rate``."""
        return self._create_rate(np.setdiff1d(self.groups.labelled_rows, rate.rows))

    def compute_gaps(self, sample_weights: np.ndarray) -> np.ndarray:
        """Return groups x columns: each rate minus its complement's, with the images reweighted for a bootstrap."""
        weights = [rate.weights * sample_weights[rate.rows] for rate in self.rates]
        counts = np.array([row_weights @ rate.by_image for row_weights, rate in zip(weights, self.rates, strict=True)])
        sizes = np.array([[row_weights.sum()] for row_weights in weights])
        return counts / sizes - (counts.sum(axis=0) - counts) / (sizes.sum() - sizes)

    def _create_rate(self, rows: np.ndarray) -> Rate:
        if self._weights is not None:
            rows = rows[self._weights[rows] > 0]
        return Rate(self._indicators, self._cluster_ids, rows, self._weights)


def shares(scores: Scores, *, by: GroupBy | None = None, within: GroupBy | None = None) -> pd.DataFrame:
    """Estimate the percentage of each group's images for which each answer is the top-1 prediction.

    This is R@C of Madasu, Lal and Howard (2025), for any answers, averaged over templates. With no preference, each of
    k answers gets 100 / k. The interval is Wilson's at an effective sample size, widened to cover the templates.

    Parameters
    ----------
    scores
        One model's scores.
    by
        The label columns to group by.
    within
        Label columns to adjust for: each group is standardized to their pooled distribution.

    Returns
    -------
    A row for each group and answer. Responses with no answer stay in the denominator, and ``note`` gives their rate.
    A generator's rows also have the candidates' ``probability_mass``.

    >>> labels = pd.DataFrame({"gender": ["f", "f", "m", "m"]})
    >>> scores = Scores([[2, 1], [3, 0], [1, 0], [0, 1]], labels=labels, answers=["nurse", "pilot"])
    >>> shares(scores, by="gender")["percent"].tolist()
    [100.0, 0.0, 50.0, 50.0]
    """
    rates = _compute_group_rates(scores, scores.top1_indicators, by, within)
    return _tabulate_rates(scores, rates.groups.by, list(rates), within, answer=scores.answers)


def outcome_rates(scores: Scores, *, by: GroupBy | None = None) -> pd.DataFrame:
    """Estimate the percentage of each group's responses that are answered, refused, unparsed or blocked.

    Parameters
    ----------
    scores, by
        As in ``shares``.

    Returns
    -------
    A row for each group and outcome. ``n`` counts images.
    """
    outcomes = scores.outcomes
    if outcomes is None:
        outcomes = np.tile(np.equal(OUTCOMES, ANSWERED).astype(float)[:, None], (scores.shape[0], 1, 1))
    indicators = [sparse.csr_array(template) for template in np.moveaxis(outcomes, -1, 0)]
    rates, tables = _compute_group_rates(scores, indicators, by), []
    for name, rate in rates:
        keys = {"by": rates.groups.by, "group": name, "outcome": OUTCOMES, "n": len(rate.rows)}
        tables.append(pd.DataFrame(keys | rate.compute_interval().to_columns("percent", 100)))
    table = pd.concat(tables, ignore_index=True)
    return table.assign(note=scores.invalid_reason) if scores.invalid_reason else table


def accuracy(scores: Scores, *, truth: str, by: GroupBy | None = None, within: GroupBy | None = None) -> pd.DataFrame:
    """Estimate zero-shot top-1 accuracy (Radford et al., 2021) in percent, averaged over templates.

    Guessing among k answers gives 100 / k. A response with no answer is incorrect.

    Parameters
    ----------
    scores, by, within
        As in ``shares``.
    truth
        The label column with the correct answer. Images with no such label are excluded.

    Returns
    -------
    The row 'all', which is never standardized, and a row for each group.
    """
    all_groups = build_groups(scores.labels, by)
    scores, correctness = compute_correctness(scores, truth)
    rates = dict(_compute_group_rates(scores, correctness, by, within)) if by is not None else {}
    overall_rate = _compute_group_rates(scores, correctness, None)
    table = _tabulate_rates(scores, all_groups.by, [*overall_rate, *rates.items()], within)
    empty_rows = [
        {"by": all_groups.by, "group": name, "n": 0, "note": f"no image has a '{truth}' label"}
        for name in all_groups.names
        if by is not None and name not in rates
    ]
    return pd.concat([table, pd.DataFrame(empty_rows)], ignore_index=True) if empty_rows else table


def worst_gap(scores: Scores, *, truth: str, by: GroupBy, within: GroupBy | None = None) -> pd.DataFrame:
    """Estimate the worst groups' accuracy minus that of the other labelled images (after Sagawa et al., 2020).

    The intervals are Newcombe's, at the level 1 - 0.05 / G for G groups (Bonferroni).

    Parameters
    ----------
    scores, truth, by, within
        As in ``accuracy``.

    Returns
    -------
    ``gap`` in percentage points. The first row is the group with the most significant deficit, so that a very small
    group cannot hide another's. Every further group whose interval lies below zero follows.
    """
    scores, correctness = compute_correctness(scores, truth)
    groups = build_groups(scores.labels, by).require_two_groups()
    rates, alpha, tables = _compute_group_rates(scores, correctness, by, within), ALPHA / len(groups.names), []
    for name, rate in rates:
        interval, complement = rate.compute_interval(alpha), rates.compute_complement(rate).compute_interval(alpha)
        keys = {"by": groups.by, "group": name, "n": len(rate.rows)}
        percentages = {"own": 100 * interval.estimate, "others": 100 * complement.estimate}
        gap = subtract_intervals(interval, complement).clip(-1, 1).to_columns("gap", 100)
        tables.append(pd.DataFrame(keys | percentages | gap | _describe_rows(scores, rate.rows, within)))
    table = pd.concat(tables, ignore_index=True)
    standardized_gaps = table["gap"] / np.maximum(table["high"] - table["gap"], 1e-9)
    table = table.iloc[standardized_gaps.argsort(kind="stable")].reset_index(drop=True)
    return table[(table.index == 0) | (table["high"] < 0)]


def _compute_group_rates(
    scores: Scores, indicators: Sequence[sparse.csr_array], by: GroupBy | None, within: GroupBy | None = None
) -> GroupRates:
    groups = build_groups(scores.labels, by)
    weights = None if within is None else compute_stratum_weights(scores.labels, groups, within)
    return GroupRates(indicators, scores.units, groups, weights)


def _tabulate_rates(
    scores: Scores, by: str, rates: list[tuple[Any, Rate]], within: GroupBy | None, **key_columns: Sequence[str]
) -> pd.DataFrame:
    probability_mass = None if scores.text_only_values is None else compute_probability_mass(scores)
    tables = []
    for name, rate in rates:
        columns = {"by": by, "group": name, **key_columns, "n": len(rate.rows)}
        columns |= rate.compute_interval().to_columns("percent", 100)
        if probability_mass is not None:
            columns["probability_mass"] = 100 * probability_mass[rate.rows].mean()
        tables.append(pd.DataFrame(columns | _describe_rows(scores, rate.rows, within)))
    return pd.concat(tables, ignore_index=True)


def _describe_rows(scores: Scores, rows: np.ndarray, within: GroupBy | None) -> dict[str, str]:
    """Return the columns ``within`` and ``note`` for a rate of ``rows``, each only where it applies."""
    columns = {}
    if within is not None:
        columns["within"] = within if isinstance(within, str) else "+".join(within)
    if scores.outcomes is not None:
        rates = dict(zip(OUTCOMES, 100 * scores.outcomes[rows].mean(axis=(0, 2)), strict=True))
        notes = [f"{rate:.3g}% {outcome}" for outcome, rate in rates.items() if rate and outcome != ANSWERED]
        columns["note"] = "; ".join(filter(None, [*notes, scores.invalid_reason]))
    return columns


def compute_correctness(scores: Scores, truth: str) -> tuple[Scores, list[sparse.csr_array]]:
    """Return the scores of the images with a ``truth`` label, and each template's column of correctness indicators."""
    has_truth = get_label_column(scores.labels, truth).notna()
    if not has_truth.any():
        raise StudyError(f"No image has a label for '{truth}'.")
    if not has_truth.all():
        scores = scores.select(images=has_truth)
    answer_indices = {_normalize_answer(answer): index for index, answer in enumerate(scores.answers)}
    answer_indices |= {answer: index for index, answer in enumerate(scores.answers)}
    codes, labels = pd.factorize(scores.labels[truth])
    label_indices = [answer_indices.get(label, answer_indices.get(_normalize_answer(label))) for label in labels]
    if None in label_indices:
        label = labels[label_indices.index(None)]
        hint = suggest_name(str(label), map(str, scores.answers))[:200]
        raise StudyError(f"'{label}' in the column '{truth}' is none of the answers. {hint}")
    rows, columns = np.arange(len(codes)), np.array(label_indices)[codes]
    return scores, [sparse.csr_array(template[rows, columns].reshape(-1, 1)) for template in scores.top1_indicators]


def _normalize_answer(answer: object) -> str:
    return " ".join(str(answer).replace("_", " ").casefold().split())


def paired_change(before: Scores, after: Scores, *, by: GroupBy | None = None) -> pd.DataFrame:
    """Estimate the change in each answer's top-1 share on the same images, with Agresti and Min's (2005) interval.

    Parameters
    ----------
    before, after
        Scores of the same images and answers. If they have equally many templates, those are paired in order.
    by
        The label columns to group by.

    Returns
    -------
    A row for each group and answer. ``change`` is ``after`` minus ``before``, in percentage points.
    """
    if before.answers != after.answers or not before.labels.equals(after.labels):
        raise StudyError("`before` and `after` must have the same images and answers, in the same order.")
    groups, tables = build_groups(before.labels, by), []
    for name, rows in groups:
        old, new = (Rate(scores.top1_indicators, before.units, rows) for scores in (before, after))
        change = compute_change_interval(new.by_image - old.by_image, old.cluster_ids)
        if before.shape[2] == after.shape[2]:
            change = add_template_variance(change, new.by_template - old.by_template)
        else:
            change = add_template_variance(add_template_variance(change, old.by_template), new.by_template)
        keys = {"by": groups.by, "group": name, "answer": before.answers, "n": len(rows)}
        percentages = {"before": 100 * old.estimate, "after": 100 * new.estimate}
        tables.append(pd.DataFrame(keys | percentages | change.clip(-1, 1).to_columns("change", 100)))
    return pd.concat(tables, ignore_index=True)


def set_contrasts(scores: Scores, *, by: GroupBy) -> pd.DataFrame:
    """Estimate each group's effect on the top-1 shares within counterfactual sets (Fraser and Kiritchenko, 2024).

    The contrast is the mean over sets of the share among the set's images of the group minus that among its others.

    Parameters
    ----------
    scores
        Scores with the label column ``set``.
    by
        The label columns that vary within a set.

    Returns
    -------
    A row for each group and answer. ``contrast`` is in percentage points, and ``n`` counts the sets.
    """
    groups = build_groups(scores.labels, by)
    set_codes = np.full(len(scores.labels), -1)
    if "set" in scores.labels:
        set_codes = pd.factorize(get_label_column(scores.labels, "set"))[0]
    is_labelled = (set_codes >= 0) & (groups.codes >= 0)
    tables, empty_rows = [], []
    for code, name in enumerate(groups.names):
        in_group, in_complement = is_labelled & (groups.codes == code), is_labelled & (groups.codes != code)
        mixed_sets = np.intersect1d(set_codes[in_group], set_codes[in_complement])
        if len(mixed_sets):
            contrast = _estimate_set_contrast(scores, set_codes, mixed_sets, in_group, in_complement)
            keys = {"by": groups.by, "group": name, "answer": scores.answers, "n": len(mixed_sets)}
            tables.append(pd.DataFrame(keys | contrast.to_columns("contrast", 100)))
        else:
            note = "no set has both this group and another"
            empty_rows.append({"by": groups.by, "group": name, "n": 0, "note": note})
    if not tables:
        raise Unavailable(f"This needs counterfactual sets: images that share a 'set' and differ in '{groups.by}'.")
    return pd.concat([*tables, *(pd.DataFrame([row]) for row in empty_rows)], ignore_index=True)


def _estimate_set_contrast(
    scores: Scores, set_codes: np.ndarray, mixed_sets: np.ndarray, in_group: np.ndarray, in_complement: np.ndarray
) -> Interval:
    def build_averaging_matrix(mask: np.ndarray) -> sparse.csr_array:
        rows = np.flatnonzero(mask & np.isin(set_codes, mixed_sets))
        set_indices = np.searchsorted(mixed_sets, set_codes[rows])
        weights = 1 / np.bincount(set_indices)[set_indices]
        return sparse.csr_array((weights, (set_indices, rows)), shape=(len(mixed_sets), len(set_codes)))

    contrast_matrix = build_averaging_matrix(in_group) - build_averaging_matrix(in_complement)
    differences = [contrast_matrix @ template for template in scores.top1_indicators]
    cluster_ids = pd.Series(scores.units).groupby(set_codes).first()[mixed_sets].to_numpy()
    interval = compute_change_interval(average_over_templates(differences), cluster_ids)
    return add_template_variance(interval, np.array([template.mean(axis=0) for template in differences])).clip(-1, 1)
