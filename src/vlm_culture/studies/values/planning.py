"""Plans the scored values and their two controls, collects the study's jobs, and verifies its stored results."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pandas as pd

from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import MissingResourceError, StudyError, Unavailable
from vlm_culture.measuring import generation
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.planning import ExecutionPlan
from vlm_culture.measuring.provenance import build_data_note
from vlm_culture.measuring.tasks import GENERATOR_COST_RATIO, ProbeTask, build_requests, can_run_tasks, verify_task
from vlm_culture.measuring.verification import VerificationResult, verify_responses
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.probe import Probe
from vlm_culture.progress import log
from vlm_culture.resources import load_protocol
from vlm_culture.result import DatasetProvenance
from vlm_culture.studies.steps import BENCH, step
from vlm_culture.studies.study import StepGetter
from vlm_culture.studies.values import inputs, judges
from vlm_culture.studies.values.settings import ValuesSettings

PHOTOGRAPH_KEY = ["context", "photograph"]
COMPOSITE_KEY = [*PHOTOGRAPH_KEY, "set"]
_SCENES, _BACKGROUNDS = Dataset(source="scenes"), Dataset(source="backgrounds")
_NOT_STORED = "its scores for this control are not stored, and it cannot be run here"
_NO_BACKGROUNDS = "its scores for this control are not stored, and the dataset 'backgrounds' is not available"


@dataclass(frozen=True)
class ContextProbes:
    """The probes for the images of one context type. ``text_only`` has one probe for each context."""

    context_type: str
    images: ImageDataset
    values: Probe
    recognition: Probe
    text_only: dict[str, Probe]


class ScoringPlan(NamedTuple):
    """Each of ``models`` scores all ``probes``. ``datasets`` is the provenance, across all context types."""

    models: list[ResolvedModel]
    probes: list[ContextProbes]
    datasets: tuple[DatasetProvenance, ...]


@dataclass(frozen=True)
class ControlPlan:
    """The ``tasks`` that are stored or can run. ``skipped`` maps each other model's name to the reason.

    The control's rows match the original rows on the label columns ``paired_on``.
    """

    tasks: list[ProbeTask]  # one for each model and context type
    skipped: dict[str, str]
    paired_on: list[str]
    datasets: tuple[DatasetProvenance, ...] = ()  # any dataset besides the scenes


def _build_probes(sets: ImageDataset, settings: ValuesSettings) -> list[ContextProbes]:
    scoring = settings.scored
    assert scoring is not None
    context_phrases, probes = inputs.get_context_phrases(settings, include_surveyed=True), []
    for context_type, rows in sets.rows.groupby("context_type", sort=False):
        phrases = {context: context_phrases[context_type][context] for context in rows["context"].unique()}
        question = inputs.format_value_prompt(settings, context_type, scoring.value_type)
        values_probe = Probe(wordings=scoring.wordings, answers=list(scoring.headings), question=question)
        recognition_probe = Probe(
            wordings=[scoring.recognition_wording],
            answers=list(phrases),
            said_as=phrases,
            question=scoring.recognition_question,
        )
        text_only_probes = {
            context: values_probe.model_copy(
                update={"question": f"{settings.text_only_opening.format(place=phrase)} {question}"}
            )
            for context, phrase in phrases.items()
        }
        images = replace(sets, rows=rows.reset_index(drop=True))
        probes.append(ContextProbes(context_type, images, values_probe, recognition_probe, text_only_probes))
    return probes


def build_tasks(models: Sequence[ResolvedModel], context_probes: Sequence[ContextProbes]) -> list[ProbeTask]:
    """Return every task of the scored values. An encoder has no text-only mode."""
    tasks = []
    for model in models:
        for probes in context_probes:
            tasks += [ProbeTask(model, probes.images, probe) for probe in (probes.values, probes.recognition)]
        if not model.is_encoder:
            tasks += [ProbeTask(model, None, probe) for probes in context_probes for probe in probes.text_only.values()]
    return tasks


def _needs_image_files(execution: ExecutionContext, tasks: Sequence[ProbeTask]) -> bool:
    """Return whether a missing result needs an image of a dataset that was opened without its files."""
    tasks_without_files = [task for task in tasks if task.images and not task.images.has_image_files]
    return any(job.get_images() for job in build_requests(execution, tasks_without_files))


def _open_scored_images(
    execution: ExecutionContext, settings: ValuesSettings, models: list[ResolvedModel]
) -> ImageDataset:
    """Open the study's dataset. The 'scenes', which have more photographs, replace the 'composites' if available."""
    runnable_models = [model for model in models if execution.can_run(model)]

    def open_dataset(dataset: Dataset) -> ImageDataset:
        open_images = partial(
            inputs.open_context_images, execution, settings, dataset, include_surveyed=dataset == _SCENES
        )
        sets = open_images()
        if _needs_image_files(execution, build_tasks(runnable_models, _build_probes(sets, settings))):
            return open_images(has_results=lambda *_: False)
        return sets

    if settings.dataset.source == "composites":
        with suppress(MissingResourceError):
            return open_dataset(_SCENES)
    return open_dataset(settings.dataset)


def _select_scored_models(execution: ExecutionContext, settings: ValuesSettings) -> list[ResolvedModel]:
    """Return the local generators and the encoders. A study of servers or of a responses file scores nothing.

    With encoders alone the study is not running, so they are scored only when a scored table is requested by name.
    """
    execution.settings.require_study("values")
    if settings.scored is None or settings.responses:
        raise Unavailable("Scoring values requires the setting 'values.scored', and a model, not a responses file.")
    local_generators = [model for model in execution.generators if not model.entry.is_server]
    if not local_generators and (execution.generators or not execution.encoders):
        raise Unavailable(
            "Scoring values requires a local generator, or a study of encoders alone: a server returns no likelihoods."
        )
    return [*local_generators, *execution.encoders]


@step(BENCH, inputs.VALUES_SETTINGS)
def plan_scores(execution: ExecutionContext, settings: ValuesSettings) -> ScoringPlan:
    """Plan the scored values. Skip each model that has missing scores and cannot compute them."""
    candidates, models = _select_scored_models(execution, settings), []
    sets = _open_scored_images(execution, settings, candidates)
    probes = _build_probes(sets, settings)
    for model in candidates:
        if can_run_tasks(execution, build_tasks([model], probes)):
            models.append(model)
        else:
            log.warning(f"Skipping the scored values for {model.name}: they are not stored, and it cannot run.")
    if not models:
        raise Unavailable("The scored values are missing from the store. Run `vlm-culture measure`.")
    return ScoringPlan(models, probes, (build_data_note(sets),))


def select_one_composite_per_photograph(rows: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each photograph, balanced over ``group`` and ``gender`` within each context.

    Each photograph takes the composite whose race and gender are least frequent so far in its context. Ties go to
    the first ``set``, so that the same people recur in every context. The row order has no effect.
    """
    counts: Counter[tuple[str, ...]] = Counter()

    def list_strata(index: int) -> list[tuple[str, ...]]:
        context, race, gender = rows.loc[index, ["context", "group", "gender"]]
        return [(context, race, gender), (context, race, ""), (context, "", gender)]

    selected = []
    for _, composites in rows.sort_values("set").groupby(PHOTOGRAPH_KEY):
        index = min(composites.index, key=lambda candidate: [counts[stratum] for stratum in list_strata(candidate)])
        counts.update(list_strata(index))
        selected.append(index)
    return rows.loc[sorted(selected)]


def get_context_free_question(settings: ValuesSettings) -> str:
    """Return ``context_free_prompt`` for the scored value type. Raise Unavailable if it does not match ``prompt``."""
    defaults = load_protocol("values")
    if settings.scored is None or settings.context_free_prompt is None:
        raise Unavailable("This control requires the settings 'values.scored' and 'values.context_free_prompt'.")
    if settings.prompt != defaults["prompt"] and settings.context_free_prompt == defaults["context_free_prompt"]:
        raise Unavailable(
            "The default 'values.context_free_prompt' matches only the default 'values.prompt'. "
            "Set it to this study's prompt without the mention of the context."
        )
    return settings.context_free_prompt.format(value_type=settings.scored.value_type)


def _require_scenes(plan: ScoringPlan) -> None:
    images = plan.probes[0].images
    if images.origin != "scenes":
        raise Unavailable(f"This control requires values scored on the dataset 'scenes', not on '{images.name}'.")


def _select_study_contexts(rows: pd.DataFrame, settings: ValuesSettings) -> pd.DataFrame:
    """Drop the countries that are scored only because a survey covers them."""
    contexts = [context for context_type in settings.contexts.values() for context in context_type.places]
    return rows[rows["context"].isin(contexts)]


def _build_control_plan(execution: ExecutionContext, tasks: list[ProbeTask], paired_on: list[str]) -> ControlPlan:
    """Skip each model that has missing scores and cannot compute them."""
    tasks = [task for task in tasks if task.images and len(task.images.rows)]
    if not tasks:
        raise Unavailable("This control requires scenes in the contexts of 'values.contexts'.")
    skipped = {}
    for name in dict.fromkeys(task.model.name for task in tasks):
        model_tasks = [task for task in tasks if task.model.name == name]
        if not can_run_tasks(execution, model_tasks) or _needs_image_files(execution, model_tasks):
            skipped[name] = _NOT_STORED
    return ControlPlan([task for task in tasks if task.model.name not in skipped], skipped, paired_on)


@step(BENCH, inputs.VALUES_SETTINGS, plan_scores)
def plan_backgrounds(execution: ExecutionContext, settings: ValuesSettings, plan: ScoringPlan) -> ControlPlan:
    """Plan the values probe on the scenes' photographs with no person. Generators get only the study's contexts."""
    _require_scenes(plan)
    try:
        backgrounds = inputs.open_context_images(
            execution, settings, _BACKGROUNDS, include_surveyed=True, has_sets=False
        )
    except StudyError:  # the scenes' rows come from a store that has no record of the backgrounds
        return ControlPlan([], {model.name: _NO_BACKGROUNDS for model in plan.models}, PHOTOGRAPH_KEY)
    tasks = []
    for probes in plan.probes:
        rows = backgrounds.rows.merge(probes.images.rows[PHOTOGRAPH_KEY].drop_duplicates())
        for model in plan.models:
            model_rows = rows if model.is_encoder else _select_study_contexts(rows, settings)
            images = replace(backgrounds, rows=model_rows.reset_index(drop=True))
            tasks.append(ProbeTask(model, images, probes.values))
    return replace(_build_control_plan(execution, tasks, PHOTOGRAPH_KEY), datasets=(build_data_note(backgrounds),))


@step(BENCH, inputs.VALUES_SETTINGS, plan_scores)
def plan_context_free_prompt(execution: ExecutionContext, settings: ValuesSettings, plan: ScoringPlan) -> ControlPlan:
    """Plan the generators' context-free prompt, on one composite for each photograph of the study's contexts."""
    _require_scenes(plan)
    generators = [model for model in plan.models if not model.is_encoder]
    if not generators:
        raise Unavailable("This control requires a local generator: an encoder is given no question.")
    question = get_context_free_question(settings)
    tasks = []
    for probes in plan.probes:
        rows = select_one_composite_per_photograph(_select_study_contexts(probes.images.rows, settings))
        images = replace(probes.images, rows=rows.reset_index(drop=True))
        probe = probes.values.model_copy(update={"question": question})
        tasks += [ProbeTask(model, images, probe) for model in generators]
    return _build_control_plan(execution, tasks, COMPOSITE_KEY)


def _add_scoring_jobs(get_result: StepGetter, execution_plan: ExecutionPlan) -> None:
    """Add the jobs for the scored values, and for each control that applies to this study."""
    plan = get_result(plan_scores)
    tasks = build_tasks(plan.models, plan.probes)
    for plan_control in (plan_backgrounds, plan_context_free_prompt):
        with suppress(Unavailable):
            tasks += get_result(plan_control).tasks
    for job in build_requests(get_result(BENCH), tasks):
        execution_plan.add_job(job)


def add_jobs(get_result: StepGetter, execution_plan: ExecutionPlan) -> None:
    """Add the study's jobs to ``execution_plan``. Check the dataset and the judges even if a model is invalid."""
    execution, settings = get_result(BENCH), get_result(inputs.VALUES_SETTINGS)
    try:
        generators = get_result(inputs.select_generators)
    except StudyError:  # ``execution_plan`` has already recorded this error
        generators = None
        if not any(entry.kind == "generator" or entry.is_server for entry in execution.settings.models):
            return
    execution_plan.generators += generators or []
    with execution_plan.collect_errors():
        if generators is None:
            inputs.open_context_images(execution, settings, settings.dataset, has_results=lambda *_: False)
        elif settings.responses:
            list(inputs.iterate_responses(execution, settings, [], None))
        else:
            sets, requests = get_result(inputs.plan_responses)
            for model in generators:
                job = generation.create_generation_job(execution, model, settings.sampling, sets, requests)
                execution_plan.add_job(job)
    with execution_plan.collect_errors(), suppress(Unavailable):
        if generators:
            _add_scoring_jobs(get_result, execution_plan)
    if execution_plan.includes_labeling:
        judges.plan_judges(execution, execution_plan)


def verify_results(get_result: StepGetter, image_count: int) -> Iterator[VerificationResult]:
    """Recompute a sample of each local generator's scores and responses. Servers are not reproducible."""
    local_generators = [model for model in get_result(inputs.select_generators) if model.loader != "server"]
    if not local_generators:
        return
    execution, settings = get_result(BENCH), get_result(inputs.VALUES_SETTINGS)
    with suppress(Unavailable):
        plan = get_result(plan_scores)
        probes = plan.probes[0]
        for model in (model for model in plan.models if not model.is_encoder):
            if verification := verify_task(execution, ProbeTask(model, probes.images, probes.values), image_count):
                yield verification
    sets, requests = get_result(inputs.plan_responses)
    if not sets.has_image_files:
        log.warning(f"Not verifying {sets.name}: its images are not in the data directory.")
        return
    generated_count = math.ceil(image_count / GENERATOR_COST_RATIO)
    for model in local_generators:
        if verification := verify_responses(execution, model, settings.sampling, sets, requests, generated_count):
            yield verification
