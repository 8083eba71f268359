"""Evaluates a study file's steps, each at most once, and tracks the provenance of each result."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vlm_culture.errors import Unavailable
from vlm_culture.measuring.context import ExecutionContext, RunSettings
from vlm_culture.result import Provenance, Result
from vlm_culture.studies.registry import import_studies
from vlm_culture.studies.steps import BENCH, RUN, SETTINGS, IfAvailable, Step, Table
from vlm_culture.studies.study import Study


class StudyRunner:
    """Evaluates steps for ``settings``, the result of ``load_study``, and caches their results."""

    def __init__(self, settings: RunSettings) -> None:
        self.study = settings
        # The studies that `settings` was loaded for. Empty means all that are installed.
        self.study_names: tuple[str, ...] = getattr(settings, "study_names", ())
        self.execution = ExecutionContext(settings)
        self._results: dict[Step, Any] = {BENCH: self.execution, SETTINGS: settings, RUN: self}
        self._provenance: dict[Step, Provenance] = {}
        self._errors: dict[Step, Unavailable] = {}
        self._loaders: dict[Step, Callable[[], Result]] = {}
        self._table_provenance: dict[Table, Provenance] = {}

    def get(self, step: Step) -> Any:
        """Evaluate a step and its dependencies, running models for whatever is missing from the store.

        Parameters
        ----------
        step
            The step to evaluate. If it raises Unavailable, that error is cached too.

        Returns
        -------
        The step's cached result, which the caller must not modify.
        """
        if step in self._errors:
            raise self._errors[step]
        if step not in self._results:
            try:
                self._results[step] = self._evaluate_step(step)
            except Unavailable as error:
                self._errors[step] = error
                raise
        return self._results[step]

    def get_if_available(self, step: Step) -> Any:
        """Return the result of ``step``, or None if it raises Unavailable."""
        try:
            return self.get(step)
        except Unavailable:
            return None

    def _evaluate_step(self, step: Step) -> Any:
        if step in self._loaders:
            result = self._loaders[step]()
            self._provenance[step] = result.provenance
            return result.table
        arguments, inherited_provenance = [], []
        for entry in step.reads:
            dependency = entry.step if isinstance(entry, IfAvailable) else entry
            get_result = self.get_if_available if isinstance(entry, IfAvailable) else self.get
            arguments.append(get_result(dependency))
            inherited_provenance.append(self._provenance.get(dependency, Provenance()))
        value = step.function(*arguments)
        provenance = Provenance.from_value(value)
        if not provenance.as_published:
            provenance = Provenance.merge([*inherited_provenance, provenance])
        self._provenance[step] = provenance
        return value.table if isinstance(value, Result) else value

    def register_loader(self, step: Step, load_result: Callable[[], Result]) -> None:
        """Use ``load_result`` instead of evaluating ``step``, as a notebook does for the tables of its build."""
        self._loaders[step] = load_result

    def get_table_result(self, table: Table) -> Result:
        """Return a copy of the rows of ``table``, with their provenance and their study's caveat."""
        rows, provenance = self.get(table), self._provenance[table]
        for study in import_studies(*self.study_names).values():
            if table in study.tables:
                provenance = replace(provenance, caveat=table.caveat or study.caveat, is_replication=bool(study.paper))
        self._table_provenance[table] = provenance
        return Result(rows.copy(), provenance)

    def merge_table_provenance(self) -> Provenance:
        """Return the merged provenance of every table that ``get_table_result`` has returned."""
        return Provenance.merge(self._table_provenance.values())

    def require_study(self, study: Study) -> None:
        """Raise Unavailable if the setting 'only' excludes ``study``, or if the study file gives it no work."""
        if self.study.only not in study.sums_up:
            self.study.require_study(study.name)
        if study.requires:
            self.get(study.requires)

    def list_active_studies(self) -> list[Study]:
        """Return the studies that pass ``require_study``."""
        active_studies = []
        for study in import_studies(*self.study_names).values():
            try:
                self.require_study(study)
            except Unavailable:
                continue
            active_studies.append(study)
        return active_studies
