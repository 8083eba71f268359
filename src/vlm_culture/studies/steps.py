"""The dependency graph of a study. A step is a function, with the steps whose results are its arguments.

A step that reads ``BENCH`` may run models. Every other step is pure, and can be called on any arrays or tables.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any


@dataclass(frozen=True, eq=False)
class Step:
    """A node of the graph. Calling it calls ``function`` directly, without a runner."""

    function: Callable[..., Any]
    reads: Sequence[Step | IfAvailable] = ()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)


@dataclass(frozen=True, eq=False)
class Table(Step):
    """A named step that returns a DataFrame, or a Result if it has provenance of its own. See ``table``."""

    name: str = ""
    description: str = ""
    paper_reference: str = ""
    caveat: str = ""
    is_private: bool = False


@dataclass(frozen=True)
class IfAvailable:
    """An optional dependency: its argument is None if ``step`` raises Unavailable."""

    step: Step


def step(*reads: Step | IfAvailable) -> Callable[[Callable[..., Any]], Step]:
    """Declare a function as a step.

    Parameters
    ----------
    *reads
        The steps whose results are the function's positional arguments.

    Returns
    -------
    A decorator that returns a Step.
    """
    return lambda function: Step(function, reads)


def table(
    name: str,
    description: str,
    *,
    reads: Sequence[Step | IfAvailable] = (),
    paper_reference: str = "",
    caveat: str = "",
    is_private: bool = False,
) -> Callable[[Callable[..., Any]], Table]:
    """Declare a function as a table, which ``vlm-culture table`` prints and the book offers as a download.

    Parameters
    ----------
    name, description
        Its unique name, and its line in ``vlm-culture table --list``.
    reads
        The steps whose results are the function's positional arguments. The table inherits their provenance.
    paper_reference
        The table or figure of a paper that it reproduces.
    caveat
        Replaces the study's caveat in its figures.
    is_private
        Whether to omit it from the book's downloads.

    Returns
    -------
    A decorator that returns a Table.
    """
    return lambda function: Table(function, reads, name, description, paper_reference, caveat, is_private)


def list_tables(*modules: ModuleType) -> list[Table]:
    """Return the tables that ``modules`` define, in source order, without those that they only import."""
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, Table) and value.function.__module__ == module.__name__
    ]


def _reject_direct_call() -> None:
    raise TypeError("This step cannot be called: StudyRunner supplies its value.")


BENCH = Step(_reject_direct_call)  # the ExecutionContext
SETTINGS = Step(_reject_direct_call)  # the validated study file
RUN = Step(_reject_direct_call)  # the StudyRunner, for steps that iterate over the studies
SEED = Step(lambda settings: settings.seed, [SETTINGS])


def section(name: str) -> Step:
    """Return the step whose result is the study file's section ``name``."""
    return Step(lambda settings: getattr(settings, name), [SETTINGS])
