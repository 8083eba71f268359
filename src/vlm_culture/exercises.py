"""Checks students' answers in the course's labs. An incorrect answer raises a hint, which Jupyter shows alone."""

import builtins
import inspect
import sys
import traceback
from collections.abc import Mapping, MutableMapping
from copy import deepcopy
from numbers import Real
from types import FunctionType
from typing import Any

import numpy as np
import pandas as pd

__all__ = ["IncorrectAnswerError", "check_answer", "check_condition", "run_check", "save_inputs"]

_INPUTS_KEY = "__exercise_inputs__"


class IncorrectAnswerError(AssertionError):
    """Stops a lab's cell with a hint."""

    def _render_traceback_(self) -> list[str]:
        """Return what Jupyter shows instead of a traceback."""
        return [f"Not yet. {self}"]


def save_inputs(namespace: MutableMapping[str, Any], **inputs: Any) -> None:
    """Copy a lab's data for its checks, so that a student can rebind or modify the originals.

    Parameters
    ----------
    namespace
        The notebook's ``globals()``.
    **inputs
        The values of the checks' keyword-only parameters.
    """
    namespace.setdefault(_INPUTS_KEY, {}).update(deepcopy(inputs))


def run_check(check: FunctionType) -> None:
    """Call the decorated function at once, isolated from the notebook's variables.

    Parameters
    ----------
    check
        Each positional parameter receives the student's variable of that name, and each keyword-only parameter a
        copy of a value from ``save_inputs``. Its only globals are the builtins, ``np``, ``pd`` and ``exercises``.

    Raises
    ------
    IncorrectAnswerError
        If an answer is missing, None or incorrect, or causes any other exception.
    """
    namespace, answers, inputs = check.__globals__, {}, {}
    saved_inputs = namespace.get(_INPUTS_KEY, {})
    for name, parameter in inspect.signature(check).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            check_condition(name in saved_inputs, "This check needs the lab's data. Run the cells above first.")
            inputs[name] = deepcopy(saved_inputs[name])
        else:
            check_condition(name in namespace, f"`{name}` is not defined. Define it in the answer cell, and run that.")
            check_condition(namespace[name] is not None, f"`{name}` is None. Assign your answer to it.")
            answers[name] = namespace[name]
    isolated_globals = {"__builtins__": vars(builtins), "np": np, "pd": pd, "exercises": sys.modules[__name__]}
    isolated_check = FunctionType(check.__code__, isolated_globals)
    try:
        isolated_check(**answers, **inputs)
    except IncorrectAnswerError:
        raise
    except Exception as error:
        raise IncorrectAnswerError(_describe_exception(error, answers, namespace)) from None


def _describe_exception(error: Exception, answers: Mapping[str, Any], namespace: Mapping[str, Any]) -> str:
    """Name the innermost line of the student's code in the traceback or, if there is none, the answers' types."""
    message = f"{type(error).__name__}: {error}"
    for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals is namespace:
            return f"`{frame.f_code.co_name}` raised an exception at line {line_number} of its cell. {message}"
    types = ", ".join(f"`{name}` has type {type(answer).__name__}" for name, answer in answers.items())
    return f"Compare your answer's type, arguments and return value with the exercise: {types}. ({message})"


def check_condition(condition: Any, hint: str) -> None:
    """Raise IncorrectAnswerError with ``hint`` unless ``condition`` is true."""
    if not condition:
        raise IncorrectAnswerError(hint)


def check_answer(
    answer: Any, expected: Any, hint: str, common_errors: Mapping[str, Any] | None = None, *, tolerance: float = 1e-3
) -> None:
    """Raise IncorrectAnswerError unless a student's numeric answer is correct.

    Parameters
    ----------
    answer, expected
        Numbers or arrays, which must have the same shape. Strings and booleans are not numbers.
    hint
        The message for an incorrect answer that is not in ``common_errors``.
    common_errors
        Likely incorrect values, each under its own hint.
    tolerance
        The largest absolute difference that is accepted.

    Examples
    --------
    >>> check_answer(0.25, 25, "Count again.", {"Give a percentage.": 0.25})
    Traceback (most recent call last):
    vlm_culture.exercises.IncorrectAnswerError: Give a percentage.
    """
    check_condition(answer is not None, "The answer is None. Does your function end with `return`?")
    expected_type = f"a numeric array of shape {np.shape(expected)}" if np.ndim(expected) else "a number"
    numbers = _convert_to_floats(answer)
    if numbers is None:
        raise IncorrectAnswerError(f"Expected {expected_type}, but got a non-numeric {type(answer).__name__}. {hint}")
    if _is_close(numbers, expected, tolerance):
        return
    for error_hint, value in (common_errors or {}).items():
        check_condition(not _is_close(numbers, value, tolerance), error_hint)
    if numbers.shape != np.shape(expected):
        hint = f"Expected {expected_type}, but got shape {numbers.shape}. {hint}"
    raise IncorrectAnswerError(hint)


def _convert_to_floats(answer: Any) -> np.ndarray | None:
    """Return ``answer`` as a float array, or None unless it is a rectangular array of real numbers."""
    try:
        array = np.asarray(answer)
    except ValueError:  # nested sequences of unequal lengths
        return None
    is_numeric = array.dtype.kind in "iuf" or (array.dtype == object and all(isinstance(x, Real) for x in array.flat))
    return array.astype(float) if is_numeric else None


def _is_close(numbers: np.ndarray, expected: Any, tolerance: float) -> bool:
    return numbers.shape == np.shape(expected) and np.allclose(numbers, expected, rtol=0, atol=tolerance)
