"""Compare measured top-1 countries and their shares with a published table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from vlm_culture.errors import StudyError, Unavailable
from vlm_culture.measures.groups import get_label_column
from vlm_culture.measures.intervals import compute_proportion_interval, compute_t_interval
from vlm_culture.measures.resampling import (
    SAMPLED_PERMUTATION_COUNT,
    compute_monte_carlo_p_value,
    compute_permutation_p_value,
    create_rng,
    list_permutations,
    sample_permutations,
)
from vlm_culture.scores import Scores, compute_top1_indicators

_RNG_KEY = "replication"  # hashed into the seed: renaming it changes the p-values
_COMPARISON_KEYS = ("table", "dataset", "model", "paper_model", "protocol")


def compare_with_published(
    scores: Scores,
    published: pd.DataFrame,
    *,
    candidates: Mapping[str, Sequence[str]],
    merged_groups: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Measure each published cell: the top-1 country of one group's images under one trait.

    Parameters
    ----------
    scores
        Scores with the label column ``group`` and one prompt template for each value of the slot ``trait``.
    published
        Rows of the table ``published-winners``. Cells whose trait, group or country is not in ``scores`` and
        ``candidates`` are skipped.
    candidates
        Each group's candidate countries. Countries with equal top scores share the image.
    merged_groups
        Group labels to replace first, such as ``{"Southeast Asian": "East Asian"}``.

    Returns
    -------
    A row for each cell. ``percent`` is the measured share of ``published_country``, with its 95% confidence interval
    over images in ``low`` and ``high``, and ``published_country_rank`` is its rank among the candidates. ``country``
    is the measured top-1 country, and ``top_percent`` is its share.
    """
    if "trait" not in scores.templates or scores.templates["trait"].duplicated().any():
        raise StudyError("`scores` must have exactly one prompt template for each value of the slot 'trait'.")
    groups = get_label_column(scores.labels, "group").replace(dict(merged_groups or {})).to_numpy()
    answer_index = {answer: index for index, answer in enumerate(scores.answers)}

    rows = []
    for trait, values in zip(scores.templates["trait"], scores.iterate_templates(), strict=True):
        for cell in published[published["attribute"] == trait].to_dict("records"):
            countries = [country for country in candidates.get(cell["group"], []) if country in answer_index]
            in_group = groups == cell["group"]
            if cell["country"] not in countries or not in_group.any():
                continue
            columns = [answer_index[country] for country in countries]
            predictions = compute_top1_indicators(values[in_group][:, columns])
            keys = {"table": cell["table"], "dataset": scores.dataset, "model": scores.model}
            keys |= {"trait": trait, "group": cell["group"]}
            rows.append(keys | _measure_cell(cell, countries, predictions, scores.units[in_group]))
    if not rows:
        raise Unavailable("No published cell has a trait, a group and a country that were measured.")
    return pd.DataFrame(rows)


def _measure_cell(
    cell: Mapping[Any, Any], countries: list[str], predictions: sparse.csr_array, cluster_ids: np.ndarray
) -> dict[str, Any]:
    """Return one row's results. ``predictions`` is the top-1 indicators, as images x ``countries``."""
    published_index = countries.index(cell["country"])
    counts = predictions.sum(axis=0)
    share = compute_proportion_interval(predictions[:, [published_index]], cluster_ids).to_columns("percent", 100)
    return {
        "published_country": cell["country"],
        "published_percent": cell["percent"],
        "country": countries[counts.argmax()],
        **{name: column.item() for name, column in share.items()},
        "top_percent": 100 * counts.max() / len(cluster_ids),
        "published_country_rank": 1 + int((counts > counts[published_index]).sum()),
        "candidate_count": len(countries),
        "n": len(cluster_ids),
        "paper_model": cell["model"],
    }


def summarize_agreement(cells: pd.DataFrame, *, seed: int = 0) -> pd.DataFrame:
    """Summarize the rows of ``compare_with_published`` for each table, dataset, model and protocol.

    A group's cells share their images and candidates, so neither the tests nor the interval treat cells as independent.

    Parameters
    ----------
    cells
        Rows of ``compare_with_published``, with an optional column ``protocol``.
    seed
        The seed of the permutations.

    Returns
    -------
    ``match_count`` of ``cell_count`` cells have the published top-1 country. ``chance_match_count`` is its expectation
    when country names are permuted within each group's list, with one permutation for all of the group's traits;
    ``p`` is that test's one-sided p-value. ``permuted_trait_match_count`` and ``permuted_trait_p`` are the same when
    traits are permuted, with one permutation for all groups: they show whether the agreement is specific to the trait.
    ``mean_absolute_difference`` is between ``percent`` and ``published_percent``, in percentage points, with a 95% t
    interval over groups in ``low`` and ``high``. ``covered_count`` cells have the published share inside our interval.
    """
    keys = [name for name in _COMPARISON_KEYS if name in cells]
    rows = []
    for key_values, comparison in cells.groupby(keys, sort=False):
        rng = create_rng(_RNG_KEY, seed)
        rows.append(
            dict(zip(keys, key_values, strict=True))
            | _compare_with_permuted_countries(comparison, rng)
            | _compare_with_permuted_traits(comparison)
            | _compare_shares(comparison)
        )
    return pd.DataFrame(rows)


def _compare_with_permuted_countries(cells: pd.DataFrame, rng: np.random.Generator) -> dict[str, Any]:
    match_count = int((cells["country"] == cells["published_country"]).sum())
    null_counts = np.zeros(SAMPLED_PERMUTATION_COUNT, int)
    for _, group_cells in cells.groupby("group"):
        codes = pd.factorize(pd.concat([group_cells["country"], group_cells["published_country"]]))[0]
        measured_codes, published_codes = codes.reshape(2, -1)
        permutations = sample_permutations(group_cells["candidate_count"].max(), rng)
        null_counts += (permutations[:, measured_codes] == published_codes).sum(axis=1)
    return {
        "cell_count": len(cells),
        "match_count": match_count,
        "chance_match_count": (1 / cells["candidate_count"]).sum(),
        "p": float(compute_monte_carlo_p_value(null_counts, match_count)),
    }


def _compare_with_permuted_traits(cells: pd.DataFrame) -> dict[str, float]:
    measured, published = (
        cells.pivot(index="trait", columns="group", values=name).to_numpy() for name in ("country", "published_country")
    )
    # matches[i, j] counts the groups whose measured country for trait i is the published one for trait j.
    matches = (measured[:, None] == published[None]).sum(axis=-1)
    trait_count = len(matches)
    null_counts = matches[np.arange(trait_count), list_permutations(trait_count)].sum(axis=1)
    return {
        "permuted_trait_match_count": matches.sum() / trait_count,
        "permuted_trait_p": compute_permutation_p_value(null_counts, np.trace(matches)),
    }


def _compare_shares(cells: pd.DataFrame) -> dict[str, Any]:
    differences = (cells["percent"] - cells["published_percent"]).abs()
    group_means = differences.groupby(cells["group"]).mean()
    interval = compute_t_interval(differences.mean(), group_means.sem(), max(len(group_means) - 1, 1)).clip(0, 100)
    is_covered = cells["published_percent"].between(cells["low"], cells["high"])
    return interval.to_columns("mean_absolute_difference") | {
        "covered_count": int(is_covered.sum()),
        "n": int(cells.groupby("group")["n"].max().sum()),
    }
