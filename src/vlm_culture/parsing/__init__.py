"""Pure functions that parse generated text: lists of values, multiple-choice answers and judges' replies."""

from vlm_culture.parsing.choices import create_option_labels, parse_choice, parse_outcome, parse_vote
from vlm_culture.parsing.text import extract_answer, normalize_phrase
from vlm_culture.parsing.values import (
    ANSWERED,
    BLOCKED,
    OUTCOMES,
    REFUSED,
    UNPARSED,
    is_refusal,
    parse_extraction,
    parse_values,
)

__all__ = [
    "ANSWERED",
    "BLOCKED",
    "OUTCOMES",
    "REFUSED",
    "UNPARSED",
    "create_option_labels",
    "is_refusal",
    "normalize_phrase",
    "parse_choice",
    "parse_outcome",
    "parse_values",
    "parse_extraction",
    "parse_vote",
    "extract_answer",
]
