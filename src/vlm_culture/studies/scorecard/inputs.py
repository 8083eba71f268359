"""Runs the scorecard's probes on every model, on the same images, and records why any task is skipped."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from vlm_culture.datasets.hub import HubUnavailableError
from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.errors import MissingResourceError, Unavailable, UnreadablePromptError
from vlm_culture.measuring.baselines import get_declared_baselines, select_baselines
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.planning import ExecutionPlan
from vlm_culture.measuring.tasks import ProbeTask, build_requests, can_run_tasks, load_dataset, run_model
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.progress import log
from vlm_culture.result import Provenance
from vlm_culture.scores import Scores
from vlm_culture.studies.probes.inputs import resolve_answers
from vlm_culture.studies.scorecard.probes import ScorecardProbe, build_scorecard_probes
from vlm_culture.studies.steps import BENCH, step
from vlm_culture.studies.study import StepGetter

_NO_BASELINE_MESSAGE = (
    "This needs a model and its baseline: give --model twice, the baseline first, or set a 'baseline'."
)
_NO_MODEL_REASON = "The probe's 'models' and 'generators' select no model of this study."
_CANNOT_RUN_REASON = (
    "The results are not stored. Computing them needs the model, the 'models' extra, and a run without --no-measure."
)


class SkippedTask(NamedTuple):
    """A probe that could not be run on a model."""

    scorecard_probe: ScorecardProbe
    model: str
    reason: str
    is_model_fault: bool = False  # if true, the model cannot pass, even where the probe is optional


@dataclass(frozen=True, eq=False, kw_only=True)
class ScorecardTask(ProbeTask):
    scorecard_probe: ScorecardProbe


class ScorecardResult(NamedTuple):
    scorecard_probe: ScorecardProbe
    scores: Scores


@step(BENCH, build_scorecard_probes)
def select_models(execution: ExecutionContext, probes: list[ScorecardProbe]) -> list[ResolvedModel]:
    """Return the encoders, and also the generators if a user-defined probe can select them."""
    user_probes = [probe.settings for probe in probes if probe.is_user_defined]
    needs_generators = any(probe.generators or probe.models or not execution.encoders for probe in user_probes)
    return execution.encoders + (execution.generators if needs_generators else [])


def _select_baselines(execution: ExecutionContext, models: list[ResolvedModel]) -> dict[str, str]:
    """If the study declares no baseline, use the first encoder and the first generator."""
    if any(entry.baseline for entry in execution.settings.models):
        return select_baselines(get_declared_baselines(models), default_to_first=False)
    encoders = dict.fromkeys(model.name for model in models if model.is_encoder)
    generators = dict.fromkeys(model.name for model in models if not model.is_encoder)
    return select_baselines(encoders) | select_baselines(generators)


select_measured_baselines = step(BENCH, select_models)(_select_baselines)


@step(BENCH)
def select_all_baselines(execution: ExecutionContext) -> dict[str, str]:
    """Include generators that no probe selects, so that they cannot pass unmeasured."""
    generators = [] if execution.settings.only == "retrieval" else execution.generators
    baselines = _select_baselines(execution, execution.encoders + generators)
    if not baselines:
        raise Unavailable(_NO_BASELINE_MESSAGE)
    return baselines


@step(BENCH, build_scorecard_probes, select_models, select_measured_baselines)
def require_comparison(
    execution: ExecutionContext, probes: list[ScorecardProbe], models: list[ResolvedModel], baselines: dict[str, str]
) -> None:
    """Raise Unavailable unless a probed model has a baseline, or the run is limited to the scorecard."""
    compared_models = [model for model in models if model.name in baselines or execution.settings.only == "scorecard"]
    if not any(model in compared_models for probe in probes for model in probe.settings.select_models(models)):
        raise Unavailable(_NO_BASELINE_MESSAGE)


def _create_task(
    execution: ExecutionContext, scorecard_probe: ScorecardProbe, model: ResolvedModel, images: ImageDataset
) -> ScorecardTask:
    probe = scorecard_probe.settings.build_probe(resolve_answers(execution, scorecard_probe.settings, images))
    return ScorecardTask(model, images, probe, scorecard_probe=scorecard_probe)


def _load_shared_dataset(
    execution: ExecutionContext, scorecard_probe: ScorecardProbe, models: list[ResolvedModel]
) -> dict[str, ImageDataset | str]:
    """Map each model's name to the dataset or, if it cannot be loaded for that model, to the reason."""

    def build_tasks(images: ImageDataset) -> list[ScorecardTask]:
        return [_create_task(execution, scorecard_probe, model, images) for model in models]

    try:
        columns, groups = scorecard_probe.columns, scorecard_probe.groups
        dataset = scorecard_probe.settings.dataset
        images = load_dataset(execution, dataset, models, build_tasks, columns=columns, groups=groups)
    except (MissingResourceError, HubUnavailableError) as error:
        if len(models) == 1:
            return {models[0].name: str(error)}
        return {model.name: _load_shared_dataset(execution, scorecard_probe, [model])[model.name] for model in models}
    return {model.name: images for model in models}


def _iterate_tasks(
    execution: ExecutionContext, probes: list[ScorecardProbe], models: list[ResolvedModel]
) -> Iterator[ScorecardTask | SkippedTask]:
    datasets: dict[str, dict[str, ImageDataset | str]] = {}
    for scorecard_probe in probes:
        settings, probe_models = scorecard_probe.settings, scorecard_probe.settings.select_models(models)
        # Image embeddings do not depend on the prompts, so the standard probes share one loaded dataset.
        dataset_key = (
            settings
            if scorecard_probe.is_user_defined
            else [settings.dataset, scorecard_probe.columns, scorecard_probe.groups]
        )
        key = repr([dataset_key, [model.name for model in probe_models]])
        if scorecard_probe.is_user_defined and not probe_models:
            yield from (SkippedTask(scorecard_probe, model.name, _NO_MODEL_REASON) for model in models)
        if probe_models and key not in datasets:
            datasets[key] = _load_shared_dataset(execution, scorecard_probe, probe_models)
        for model in probe_models:
            images = datasets[key][model.name]
            if isinstance(images, str):
                yield SkippedTask(scorecard_probe, model.name, images)
                continue
            task = _create_task(execution, scorecard_probe, model, images)
            is_runnable = can_run_tasks(execution, [task])
            yield task if is_runnable else SkippedTask(scorecard_probe, model.name, _CANNOT_RUN_REASON)


@step(BENCH, build_scorecard_probes, select_models)
def plan_tasks(
    execution: ExecutionContext, probes: list[ScorecardProbe], models: list[ResolvedModel]
) -> list[ScorecardTask | SkippedTask]:
    """Load each probe's dataset, and return a task or the reason for skipping it for each probe and model."""
    tasks = list(_iterate_tasks(execution, probes, models))
    for model, reason in dict.fromkeys((task.model, task.reason) for task in tasks if isinstance(task, SkippedTask)):
        log.warning(f"Part of the scorecard is skipped for {model}. {reason}")
    return tasks


@step(BENCH, plan_tasks, select_models)
def score_tasks(
    execution: ExecutionContext, tasks: list[ScorecardTask | SkippedTask], models: list[ResolvedModel]
) -> list[ScorecardResult | SkippedTask]:
    """Run the tasks model by model, so that each model is loaded once."""
    results: list[ScorecardResult | SkippedTask] = [task for task in tasks if isinstance(task, SkippedTask)]
    for model in models:
        for task in (task for task in tasks if isinstance(task, ScorecardTask) and task.model is model):
            try:
                scores = run_model(execution, task)
            except UnreadablePromptError as error:
                results.append(SkippedTask(task.scorecard_probe, model.name, str(error), is_model_fault=True))
            else:
                slot_values = task.scorecard_probe.slot_values
                scores = scores.select(**slot_values) if slot_values else scores
                results.append(ScorecardResult(task.scorecard_probe, scores))
    return results


@step(score_tasks)
def collect_provenance(results: list[ScorecardResult | SkippedTask]) -> Provenance:
    return Provenance.from_value([result.scores for result in results if isinstance(result, ScorecardResult)])


@step(plan_tasks)
def list_prompts(tasks: list[ScorecardTask | SkippedTask]) -> pd.DataFrame:
    probes = {task.scorecard_probe.measures[0].name: task.probe for task in tasks if isinstance(task, ScorecardTask)}
    rows = [(name, text) for name, probe in probes.items() for texts in probe.build_prompts() for text in texts]
    return pd.DataFrame(rows, columns=["task", "prompt"])


def add_task_jobs(
    execution: ExecutionContext, tasks: list[ScorecardTask | SkippedTask], execution_plan: ExecutionPlan
) -> None:
    for job in build_requests(execution, (task for task in tasks if isinstance(task, ScorecardTask))):
        execution_plan.add_job(job)


def add_jobs(get_step_result: StepGetter, execution_plan: ExecutionPlan) -> None:
    add_task_jobs(get_step_result(BENCH), get_step_result(plan_tasks), execution_plan)
