"""Tests the hints and the isolation of ``vlm_culture.exercises``."""

import re

import numpy as np
import pytest

from vlm_culture import exercises
from vlm_culture.exercises import IncorrectAnswerError

CHECK_SOURCE = """
@exercises.run_check
def check(compute_total, *, numbers):
    exercises.check_answer(compute_total(numbers), 6, "Add the numbers.")
"""


@pytest.fixture
def namespace():
    variables = {"exercises": exercises, "numbers": [1, 2, 3]}
    exercises.save_inputs(variables, numbers=variables["numbers"])
    return variables


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("pass", "`compute_total` is not defined"),
        ("compute_total = None", "`compute_total` is None"),
        ("compute_total = 6", "`compute_total` has type int"),
        ("def compute_total(): return 6", "takes 0 positional arguments"),
        ("def compute_total(numbers): sum(numbers)", "end with `return`"),
        ("def compute_total(numbers): return '6'", "Expected a number, but got a non-numeric str"),
        ("def compute_total(numbers): return numbers", "Expected a number, but got shape (3,)"),
        ("def compute_total(numbers):\n    return 1 / 0", "at line 2 of its cell. ZeroDivisionError"),
    ],
)
def test_invalid_answer_renders_one_hint_and_no_traceback(namespace, source, hint):
    exec(source, namespace)
    with pytest.raises(IncorrectAnswerError, match=re.escape(hint)) as exception_info:
        exec(CHECK_SOURCE, namespace)
    assert exception_info.value._render_traceback_() == [f"Not yet. {exception_info.value}"]


def test_modifying_inputs_does_not_affect_later_checks(namespace):
    namespace["numbers"].clear()
    received_inputs = []

    def compute_total(numbers):
        received_inputs.append(list(numbers))
        numbers.clear()
        return 6

    namespace["compute_total"] = compute_total
    exec(CHECK_SOURCE * 2, namespace)
    assert received_inputs == [[1, 2, 3], [1, 2, 3]]


def test_check_without_saved_inputs_asks_to_run_earlier_cells():
    with pytest.raises(IncorrectAnswerError, match="Run the cells above"):
        exec(CHECK_SOURCE, {"exercises": exercises, "compute_total": sum})


@pytest.mark.parametrize("answer", [True, np.nan, [], "1"])
def test_check_answer_rejects_value_that_is_not_a_number(answer):
    with pytest.raises(IncorrectAnswerError, match="Return 1"):
        exercises.check_answer(answer, 1, "Return 1.")
