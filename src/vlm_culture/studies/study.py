"""The plugin interface: what a study declares to the commands, the book and the explorer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from vlm_culture.measuring.planning import ExecutionPlan
from vlm_culture.measuring.verification import VerificationResult
from vlm_culture.result import Provenance
from vlm_culture.studies.claims import SimulationScenario
from vlm_culture.studies.steps import Step, Table

StepGetter = Callable[[Step], Any]  # returns a step's result


@dataclass(frozen=True)
class NotebookPage:
    """A page of the book that a study adds.

    Parameters
    ----------
    name
        The page's file name, without a suffix.
    notebook
        The notebook to execute. A relative path starts at the book's directory.
    title
        Replaces the notebook's title.
    parameters
        Values for the notebook's parameter cell.
    excluded_tags
        Cells with any of these tags are removed.
    unavailable_reason
        If set, the page shows this text and the notebook is not executed.
    """

    name: str
    notebook: Path
    title: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    excluded_tags: Sequence[str] = ()
    unavailable_reason: str = ""


@dataclass(frozen=True)
class Panel:
    """One chart of the explorer, with ``rows`` of the table named ``table``.

    ``rows`` has the columns 'model', 'answer' and 'text', the formatted estimate. If it has a column 'clear', only the
    markers of those rows are filled, and ``note`` explains them.
    """

    table: str
    title: str
    rows: pd.DataFrame
    note: str = ""


@dataclass(frozen=True)
class View:
    """What the explorer shows for one selection. The first of ``panels`` orders the answers.

    ``menus`` maps each menu's name to its selected option, broadest first. ``findings`` has a sentence for each model.
    """

    menus: Mapping[str, str]
    prompt: str
    findings: Mapping[str, str]
    panels: Sequence[Panel]
    provenance: Provenance


@dataclass(frozen=True, eq=False)
class Study:
    """A study's definition: ``STUDY`` in a package under ``studies``, or the target of an entry point.

    Parameters
    ----------
    name, title, tables
        The only required fields. ``name`` is also its section in a study file, and its value of ``--only``.
    settings, defaults
        The type of its section, which pydantic validates, and the values that a study file overrides.
    requires
        A step that raises Unavailable if the study file gives this study no work.
    sums_up
        The studies that it summarises. It is also active when ``--only`` names one of them.
    caveat, paper
        The sentence inside each of its figures, and the paper that it replicates.
    plan
        Adds its jobs to the ExecutionPlan of ``measure``.
    after_measuring
        The steps that ``measure`` computes once those jobs are done.
    verify
        Recomputes a given number of images, and compares the results with the store.
    claims, headlines, coverage, prompts
        Steps that return its rows of the tables of these names.
    provenance
        A step that returns its Provenance.
    worlds
        Returns its scenarios for ``simulate``.
    pages, views
        Steps that return its NotebookPages, and its Views for the explorer.
    own_pages
        Pages of the table of contents that are dropped unless an active study lists them here.
    picture
        The table for the book's first page, and the function that plots it.
    position
        Its sort key among the studies.
    """

    name: str
    title: str
    tables: Sequence[Table]
    settings: Any = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    requires: Step | None = None
    sums_up: Sequence[str] = ()
    caveat: str = ""
    paper: str = ""
    plan: Callable[[StepGetter, ExecutionPlan], None] | None = None
    after_measuring: Sequence[Step] = ()
    verify: Callable[[StepGetter, int], Iterable[VerificationResult]] | None = None
    claims: Step | None = None
    headlines: Step | None = None
    coverage: Step | None = None
    prompts: Step | None = None
    provenance: Step | None = None
    worlds: Callable[[], Sequence[SimulationScenario]] | None = None
    pages: Step | None = None
    own_pages: Sequence[str] = ()
    views: Step | None = None
    picture: tuple[Table, Callable[[Any], Any]] | None = None
    position: int = 100
