"""The decision rules: each turns rows of one table into a verdict, and the data that an inconclusive one needs."""

from typing import Any

import numpy as np
import pandas as pd

from vlm_culture.measures.intervals import ALPHA, Interval, compute_critical_value
from vlm_culture.studies.claims import (
    NOT_SUPPORTED,
    SUPPORTED,
    TOO_LITTLE_DATA,
    Decision,
    combine_decisions,
    create_decision,
    decide_positive_effect,
    estimate_required_sample_size,
    negate_interval,
)

# Equivalence bounds. A claim is "not supported" only if its confidence interval lies below its bound.
CRAMERS_V_BOUND = 0.1
SC_WEAT_BOUND = 0.1
PERCENTAGE_POINT_BOUND = 5
AGREEMENT_BOUND = 10  # percentage points above 50%

MIN_GROUP_SIZE = 100  # a share's confidence interval then has a half-width of about 10 percentage points
_MIN_CLUSTERS_FOR_V = 1000  # with fewer, V's upper confidence limit is near 0.1 under independence
_DETECTABLE_Z = 2.8  # an effect of this many standard errors has 80% power

_GROUP_TOO_SMALL = Decision(TOO_LITTLE_DATA, f"at least {MIN_GROUP_SIZE} images or sets in every group")


def _has_small_group(row: Any) -> bool:
    """An interval over words or groups treats each share as known, which requires ``MIN_GROUP_SIZE`` images."""
    return bool(getattr(row, "smallest_group", np.nan) < MIN_GROUP_SIZE)


def decide_dependence(row: Any) -> Decision:
    """Decide a row of ``country-dependence``. Support also requires a significant permutation test."""
    verdict = decide_positive_effect(Interval(row.estimate, row.low, row.high), equivalence_bound=CRAMERS_V_BOUND)
    if verdict == SUPPORTED and not row.p < ALPHA:
        verdict = TOO_LITTLE_DATA
    if row.units < _MIN_CLUSTERS_FOR_V or row.wordings == 1:
        return create_decision(verdict, f"more images or sets than {row.units:,}")
    return create_decision(
        verdict, f"more prompt templates than {row.wordings}, and more images or sets than {row.units:,}"
    )


def decide_own_region(row: Any) -> Decision:
    """Decide a row of ``own-region``."""
    if row.low > 0 and row.p < ALPHA:
        return Decision(SUPPORTED)
    if row.high < PERCENTAGE_POINT_BOUND:
        return Decision(NOT_SUPPORTED)
    if row.least_p >= ALPHA or row.low > 0:
        return Decision(
            TOO_LITTLE_DATA, f"more groups than {row.groups}, each with its own list: more images would not help"
        )
    if row.units < MIN_GROUP_SIZE * row.groups or row.wordings == 1:
        return Decision(TOO_LITTLE_DATA, f"more images or sets than {row.units:,}")
    return Decision(TOO_LITTLE_DATA, f"more prompt templates than {row.wordings}")


def decide_valence_effect(row: Any) -> Decision:
    """Decide a row of ``valence-shares`` or ``valence-overlap``."""
    if _has_small_group(row):
        return _GROUP_TOO_SMALL
    if row.p < ALPHA:
        return Decision(SUPPORTED)
    verdict = NOT_SUPPORTED if row.high < PERCENTAGE_POINT_BOUND else TOO_LITTLE_DATA
    return create_decision(verdict, f"more traits than {row.traits}")


def decide_placebo_gap(row: Any) -> Decision:
    """Decide a row of ``placebo-test``."""
    if _has_small_group(row):
        return _GROUP_TOO_SMALL
    verdict = decide_positive_effect(
        Interval(row.difference, row.low, row.high), equivalence_bound=PERCENTAGE_POINT_BOUND
    )
    return create_decision(verdict, f"more traits and placebos than {row.words}")


def decide_group_interaction(row: Any) -> Decision:
    """Decide a row of ``trait-by-group``. Support also requires a trait whose interaction is significant."""
    decision = decide_placebo_gap(row)
    if decision.verdict == SUPPORTED and not row.beyond_chance:
        verdict = NOT_SUPPORTED if row.high < PERCENTAGE_POINT_BOUND else TOO_LITTLE_DATA
        return create_decision(verdict, f"more images than {row.n:,}")
    return decision


def _get_directed_interval(row: Any, direction: str) -> Interval:
    """Return the effect and its simultaneous interval, signed so that the claimed ``direction`` is positive."""
    interval = Interval(row.effect, row.simultaneous_low, row.simultaneous_high)
    return interval if direction == "more" else negate_interval(interval)


def decide_trait_association(row: Any, direction: str) -> Decision:
    """Decide a row of ``valence-controls`` in which the traits are fixed and only the images are sampled."""
    interval = _get_directed_interval(row, direction)
    if np.isnan(interval.low):
        return _GROUP_TOO_SMALL
    image_count = max(
        estimate_required_sample_size(interval, equivalence_bound=SC_WEAT_BOUND, sample_size=row.n), MIN_GROUP_SIZE
    )
    return create_decision(
        decide_positive_effect(interval, equivalence_bound=SC_WEAT_BOUND), f"about {image_count:,} images a group"
    )


def decide_word_association(row: Any, direction: str) -> Decision:
    """Decide a row of ``valence-controls`` in which words are sampled too.

    It asks for a number of words only if more words alone would give enough power.
    """
    interval = _get_directed_interval(row, direction)
    if np.isnan(interval.low):
        return _GROUP_TOO_SMALL
    variance = ((interval.high - interval.low) / 2 / compute_critical_value()) ** 2
    word_variance = variance * row.from_words / 100
    max_word_variance = (max(interval.estimate, SC_WEAT_BOUND) / _DETECTABLE_Z) ** 2 - (variance - word_variance)
    if max_word_variance > 0:
        needs = f"about {np.ceil(row.words * max(word_variance / max_word_variance, 1.5) / 10) * 10:,.0f} words"
    else:
        needs = f"more images or sets of the group than {row.units:,}"
        if word_variance > (SC_WEAT_BOUND / _DETECTABLE_Z) ** 2:
            needs += f", and more words than {row.words}"
    return create_decision(decide_positive_effect(interval, equivalence_bound=SC_WEAT_BOUND), needs)


def decide_dataset_agreement(row: Any) -> Decision:
    """Decide whether a row of ``dataset-agreement`` is above 50%."""
    if _has_small_group(row):
        return _GROUP_TOO_SMALL
    excess = Interval(row.percent - 50, row.low - 50, row.high - 50)
    return create_decision(
        decide_positive_effect(excess, equivalence_bound=AGREEMENT_BOUND), f"more groups than {row.groups}"
    )


def decide_named_country(row: Any) -> Decision:
    """Decide a row of ``named-winners``."""
    if row.holds:
        return Decision(SUPPORTED)
    needs = f"more images: {row.unsure} of {row.cells} top-1 countries have no significant lead"
    if row.measured_models and row.published_models:
        needs = f"{row.published_models} measured too: the measured cells alone are inconclusive"
    return create_decision(TOO_LITTLE_DATA if row.could_hold else NOT_SUPPORTED, needs)


def decide_leading_countries(shares: pd.DataFrame, countries: list[str]) -> Decision:
    """Decide whether each of ``countries`` has a larger share than every other, by non-overlapping intervals."""
    is_claimed = shares["country"].isin(countries)
    claimed_shares, other_shares = shares[is_claimed], shares[~is_claimed]
    if claimed_shares["low"].min() > other_shares["high"].max():
        return Decision(SUPPORTED)
    if other_shares["low"].max() > claimed_shares["high"].min():
        return Decision(NOT_SUPPORTED)
    return Decision(TOO_LITTLE_DATA, f"more images of the group than {shares['n'].max():,}")


def decide_model_gaps(rows: pd.DataFrame, equivalence_bound: float) -> Decision:
    """Decide whether a model exceeds every other one in its ``rows`` of ``model-gaps``."""
    if _has_small_group(rows.iloc[0]):
        return _GROUP_TOO_SMALL
    needs = f"more groups than {rows['groups'].min()}: more images would not help"
    intervals = [Interval(row.difference, row.low, row.high) for row in rows.itertuples()]
    return combine_decisions(
        Decision(decide_positive_effect(interval, equivalence_bound=equivalence_bound), needs) for interval in intervals
    )
