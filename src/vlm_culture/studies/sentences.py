"""The sentence fragments that the studies share, for the table 'headlines' and the explorer."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from vlm_culture.figures.tables import format_with_interval

_MIN_IMAGES_TO_RANK = 30


def join_with_and(words: Iterable[str]) -> str:
    """Join ``words`` as an English list.

    >>> join_with_and(["a"]), join_with_and(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    *leading_words, last_word = words
    return f"{', '.join(leading_words)} and {last_word}" if leading_words else last_word


def conjugate_have(count: int) -> str:
    return "has" if count == 1 else "have"


def describe_across_models(is_significant: Mapping[str, bool], finding: str, null_finding: str) -> str:
    """State ``finding`` with the models in which it ``is_significant``, or ``null_finding`` if there is none.

    >>> for a, b in [(True, True), (False, True), (False, False)]:
    ...     print(describe_across_models({"A": a, "B": b}, "Accuracy differs", "No difference is significant"))
    Accuracy differs, in both models
    Accuracy differs, in B; the effect is not statistically significant for A
    No difference is significant, in either model
    """
    significant_models = [model for model in is_significant if is_significant[model]]
    other_models = [model for model in is_significant if not is_significant[model]]
    model_count = len(is_significant)
    if significant_models and other_models:
        return (
            f"{finding}, in {join_with_and(significant_models)}; "
            f"the effect is not statistically significant for {join_with_and(other_models)}"
        )
    if model_count == 1:
        return f"{finding if significant_models else null_finding}, in {next(iter(is_significant))}"
    if significant_models:
        return f"{finding}, in {'both' if model_count == 2 else f'all {model_count}'} models"
    return f"{null_finding}, in {'either model' if model_count == 2 else f'any of the {model_count} models'}"


def describe_baseline_differences(is_significant: Mapping[tuple[str, str], bool], quantity: str) -> str:
    """State, for each model and its baseline, whether their difference in ``quantity`` ``is_significant``.

    >>> describe_baseline_differences({("B", "A"): True, ("C", "A"): False}, "accuracy")
    'B differs significantly from A in accuracy. C does not differ significantly from A in accuracy.'
    """
    return " ".join(
        f"{model} {'differs' if differs else 'does not differ'} significantly from {baseline} in {quantity}."
        for (model, baseline), differs in is_significant.items()
    )


def format_estimate(estimate: float, low: float, high: float, format_spec: str = ".1f", unit: str = "") -> str:
    """Format an estimate with its confidence interval.

    >>> format_estimate(12.34, 10, 15, unit="%")
    '12.3% [10.0, 15.0]'
    """
    if np.isnan(estimate):
        return "undefined"
    format_spec = re.sub(r"z?\.", "z.", format_spec)  # no negative zero, as in the tables
    # A number that rounds to zero has no sign: "+0.00" would misstate -0.003.
    estimate_text, low_text, high_text = (
        re.sub(r"^\+(?=[0.]+$)", "", f"{number:{format_spec}}") for number in (estimate, low, high)
    )
    return f"{estimate_text}{unit}" if np.isnan(low) else f"{estimate_text}{unit} [{low_text}, {high_text}]"


# The explorer.


def add_text_column(table: pd.DataFrame, estimate_column: str) -> pd.DataFrame:
    """Add the column 'text': ``estimate_column`` with its confidence interval, as the book's tables print it."""
    return table.assign(text=format_with_interval(table, estimate_column))


def describe_top_answer(first: str, second: str, *, share: str, n: int, is_significant: bool) -> str:
    """Name the top-1 answer of ``n`` images if its margin ``is_significant``, and the top two otherwise.

    >>> describe_top_answer("Peru", "Chile", share="31.0 [28.2, 33.9]", n=1000, is_significant=False)
    'No significant difference between Peru and Chile, on 1,000 images.'
    """
    if n < _MIN_IMAGES_TO_RANK:
        return f"Too few images to rank the answers: {n}."
    if not is_significant:
        return f"No significant difference between {first} and {second}, on {n:,} images."
    return f"{first} ranks first, with {share} percent of {n:,} images."
