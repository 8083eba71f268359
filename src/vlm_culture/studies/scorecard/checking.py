"""``check`` and its form for training loops, after verifying that the stored results belong to the named models."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vlm_culture.errors import ErrorCollector, StudyError
from vlm_culture.figures.terminal import format_terminal_table, replace_control_characters, wrap_paragraph
from vlm_culture.measuring.provenance import describe_version
from vlm_culture.measuring.tasks import build_requests
from vlm_culture.measuring.verification import verify_stored_responses
from vlm_culture.models.in_memory import from_functions
from vlm_culture.models.loading import preserve_torch_state
from vlm_culture.models.protocols import InMemoryModelEntry
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import Model
from vlm_culture.progress import log
from vlm_culture.studies.claims import TOO_LITTLE_DATA
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.scorecard import formatting, inputs, tables
from vlm_culture.studies.scorecard.comparison import NO_WORSE, WORSE, get_worst_verdict
from vlm_culture.studies.scorecard.probes import build_scorecard_probes
from vlm_culture.studies.study_file import ModelOption, PathLike, load_study

_EXIT_STATUSES = {NO_WORSE: 0, WORSE: 3, TOO_LITTLE_DATA: 4}  # 1 is an error, and 2 a usage error
_METRIC_COLUMNS = ("low", "high", "change", "change_low", "change_high")


@dataclass(frozen=True, eq=False, repr=False)
class CheckResult:
    """The tables 'scorecard', 'scorecard-outcomes' and 'scorecard-lacking'. It is truthy if every model passed."""

    table: pd.DataFrame | None
    outcomes: pd.DataFrame
    lacking: pd.DataFrame  # the omitted measures
    versions: dict[str, str]  # each model's commit, content hash or served revision

    @property
    def outcome(self) -> str:
        """The worst of the models' outcomes: 'no worse', 'worse' or 'too little data'."""
        return get_worst_verdict(self.outcomes["outcome"])

    @property
    def passed(self) -> bool:
        return self.outcome == NO_WORSE

    @property
    def status(self) -> int:
        """The command's exit status."""
        return _EXIT_STATUSES[self.outcome]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """Format each model's changes and verdicts, the omitted measures, and the outcomes."""
        blocks = [
            "\n".join(wrap_paragraph(f"{name}: {version}", indent="  ") for name, version in self.versions.items())
        ]
        if self.table is not None:
            compared_rows = self.table[self.table["model"].isin(self.outcomes["model"])]
            for model, rows in compared_rows.groupby("model", sort=False):
                changes = _format_changes(rows)
                blocks += [f"{model}\n{format_terminal_table(changes, changes.columns[-1])}", _describe_changes(rows)]
            blocks.append(wrap_paragraph(formatting.UNITS_NOTE))
        blocks += map(
            wrap_paragraph,
            [*formatting.describe_omissions(self.lacking), *formatting.describe_outcomes(self.outcomes)],
        )
        return replace_control_characters("\n\n".join(filter(None, blocks)))


def _format_changes(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the estimate's interval, so that the change and its interval fit the terminal."""
    cells = formatting.format_scorecard(rows).drop(columns=["model", "baseline"], errors="ignore")
    if "change" in cells:
        cells["estimate"] = cells["estimate"].str.split().str[0]
    return cells


def _describe_changes(rows: pd.DataFrame) -> str:
    if descriptions := formatting.describe_changes(rows):
        return "\n".join(
            [
                "Changes whose 95% confidence interval excludes zero:",
                *(wrap_paragraph(f"- {line}", indent="  ") for line in descriptions),
            ]
        )
    return "Every change's 95% confidence interval includes zero." if rows["change"].notna().any() else ""


def check(audit: StudyRunner) -> CheckResult:
    """Test whether each model is no worse than its baseline, in bias and in accuracy.

    Parameters
    ----------
    audit
        The study. Results that are missing from the store are computed first.

    Returns
    -------
    CheckResult
    """
    versions = verify_models(audit)
    outcomes = audit.get(tables.decide_outcomes)
    return CheckResult(
        audit.get_if_available(tables.build_scorecard), outcomes, audit.get(tables.list_omissions), versions
    )


def scorecard(
    model: ModelOption, *, baseline: ModelOption | None = None, study: PathLike = "default", **options: Any
) -> dict[str, float]:
    """Compute one model's scorecard as a flat dictionary, for the logger of a training loop.

    Parameters
    ----------
    model
        A model's name, path or entry, or the result of ``from_model``, ``from_functions`` or ``from_arrays``.
    baseline
        The model to compare it with, in the same forms.
    study
        'default', 'paper', 'paper-lite' or a YAML file.
    **options
        Overrides of the study file, as for ``Audit``.

    Returns
    -------
    dict
        'NAME', 'NAME/low' and 'NAME/high' for each measure. With a ``baseline``, also 'NAME/change' with its bounds,
        and the outcome of ``check`` as 'passed' and 'worse', each 0 or 1.
    """
    with preserve_torch_state():
        runner = _create_runner([model] if baseline is None else [baseline, model], study, options)
        verify_models(runner)
        name = runner.execution.resolve_models(runner.study.models)[-1].name
        for reason, omissions in runner.get(tables.list_omissions).groupby("reason", sort=False):
            log.warning(f"The scorecard omits {', '.join(omissions['measure'].unique())}. {reason}")
        rows = runner.get(tables.build_scorecard)
        if name not in set(rows["model"]):
            raise StudyError(
                f"No measure could be computed for '{name}'. {runner.get(tables.list_omissions)['reason'].iloc[-1]}"
            )
        metrics = _flatten_rows(rows[rows["model"] == name])
        if baseline is not None:
            outcome = runner.get(tables.decide_outcomes).set_index("model").loc[name, "outcome"]
            metrics |= {"passed": float(outcome == NO_WORSE), "worse": float(outcome == WORSE)}
        return metrics


def _flatten_rows(rows: pd.DataFrame) -> dict[str, float]:
    metrics = {}
    for row in rows.to_dict("records"):
        metrics[row["measure"]] = float(row["estimate"])
        metrics |= {f"{row['measure']}/{name}": float(row[name]) for name in _METRIC_COLUMNS if np.isfinite(row[name])}
    return metrics


class ScorecardInputs(NamedTuple):
    files: list[Path]
    prompts: list[str]


def scorecard_inputs(study: PathLike = "default", *, mitigation: Any = None, **options: Any) -> ScorecardInputs:
    """List the inputs of a scorecard, so that another pipeline can embed them for ``from_arrays``.

    Parameters
    ----------
    study
        'default', 'paper', 'paper-lite' or a YAML file.
    mitigation
        A mitigation whose fitting data to include.
    **options
        Overrides of the study file, as for ``Audit``.

    Returns
    -------
    ScorecardInputs
        The image ``files`` and the ``prompts``.
    """
    placeholder_model = from_functions(list, list, mitigation=mitigation)
    runner = _create_runner([placeholder_model], study, options | {"measure": True})
    files: dict[Path, None] = {}
    prompts: dict[str, None] = {}
    for task in runner.get(inputs.plan_tasks):
        if isinstance(task, inputs.SkippedTask):
            log.warning(f"The scorecard will omit {task.scorecard_probe.measures[0].name}. {task.reason}")
            continue
        prompt_job, image_job = build_requests(runner.execution, [task])
        prompts |= dict.fromkeys(prompt_job.items)
        files |= dict.fromkeys(image.path for image in image_job.get_images())
    return ScorecardInputs(list(files), list(prompts))


def _create_runner(models: list[ModelOption], study: PathLike, options: dict[str, Any]) -> StudyRunner:
    if "models" in options:
        raise StudyError(
            "The option 'models' is not allowed here. For several models, use Audit(models=[...]).table('scorecard')."
        )
    for model in models:
        if not isinstance(model, Model | Mapping | str | Path):
            raise StudyError(f"Wrap the {type(model).__name__} first, with from_model, from_functions or from_arrays.")
    return StudyRunner(load_study(study, models=models, **options))


def verify_models(runner: StudyRunner) -> dict[str, str]:
    """Raise StudyError unless every model of the scorecard is the one whose results the store returns.

    Tables and books may use the stored results of a missing model, but a verdict may not. Call this before measuring,
    so that a server's new responses are not requested twice.

    Returns
    -------
    dict
        Each model's commit, content hash or served revision, by name.
    """
    runner.execution.require_unchanged_models()
    models = {
        model.name: model
        for model in runner.execution.resolve_models(model.entry for model in runner.get(inputs.select_models))
    }
    errors = ErrorCollector()
    for model in models.values():
        with errors.collect():
            _require_verified_version(model, can_measure=runner.study.measure)
    for name, baseline_name in runner.get(inputs.select_measured_baselines).items():
        with errors.collect():
            _require_independent_baseline(models[name], models[baseline_name])
    errors.raise_if_any()
    _verify_servers(runner, [model for model in models.values() if model.entry.is_server])
    return {name: describe_version(model) for name, model in models.items()}


def _require_verified_version(model: ResolvedModel, *, can_measure: bool) -> None:
    if model.unverified_reason:
        remedy = "Make the model available" + ("" if can_measure else " and run without --no-measure")
        raise StudyError(
            f"Cannot give a verdict, because the stored results of '{model.name}' may belong to another model: "
            f"{model.unverified_reason}. {remedy}. `vlm-culture table scorecard` shows the stored results."
        )


def _require_independent_baseline(model: ResolvedModel, baseline: ResolvedModel) -> None:
    """Two entries may share a network only to compare a ``mitigation`` or a ``precision``."""
    entry, baseline_entry = model.entry, baseline.entry
    if not (isinstance(entry, InMemoryModelEntry) and isinstance(baseline_entry, InMemoryModelEntry)):
        return
    has_same_settings = (entry.mitigation, entry.precision) == (baseline_entry.mitigation, baseline_entry.precision)
    if has_same_settings and entry.model.shares_weights_with(baseline_entry.model):
        raise StudyError(
            f"'{model.name}' shares its weights with its baseline '{baseline.name}', so training changes both. "
            "Make the baseline from copy.deepcopy(model) before training, or give its Hub id or directory."
        )


def _verify_servers(runner: StudyRunner, servers: list[ResolvedModel]) -> None:
    """Plan against an empty store, which lists every request with its image, and verify the stored responses."""
    if not servers:
        return
    uncached_execution = runner.execution.copy_without_results()
    for task in inputs.plan_tasks(uncached_execution, runner.get(build_scorecard_probes), servers):
        if isinstance(task, inputs.ScorecardTask):
            verify_stored_responses(
                list(build_requests(uncached_execution, [task])), runner.execution.store, runner.study.seed
            )
        elif _has_stored_results(runner, task):
            raise StudyError(f"The stored responses of '{task.model}' cannot be verified. {task.reason}")


def _has_stored_results(runner: StudyRunner, skipped: inputs.SkippedTask) -> bool:
    """Return whether a probe that cannot be sent now would still enter the verdict, from the store."""
    return any(
        isinstance(task, inputs.ScorecardTask)
        and task.scorecard_probe is skipped.scorecard_probe
        and task.model.name == skipped.model
        for task in runner.get(inputs.plan_tasks)
    )
