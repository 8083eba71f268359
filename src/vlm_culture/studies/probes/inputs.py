"""Plans and scores the study's probes, for each model, language and combination of slot values."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from vlm_culture.datasets.hub import HubUnavailableError
from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import MissingResourceError, StudyError, Unavailable, suggest_name
from vlm_culture.measuring import scoring
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.planning import ExecutionPlan
from vlm_culture.measuring.tasks import ProbeTask, build_requests, can_run_tasks, load_dataset, run_tasks, verify_task
from vlm_culture.measuring.verification import VerificationResult
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.progress import log
from vlm_culture.result import Provenance
from vlm_culture.scores import Scores
from vlm_culture.studies.probes.languages import ENGLISH, translate_countries
from vlm_culture.studies.probes.settings import ProbeSettings, ProbesSection, Translation
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.steps import BENCH, Step, section, step
from vlm_culture.studies.study import StepGetter

PROBES = section("probes")
SAMPLED_SUFFIX = " (sampled)"  # appended to a probe's name for the variant that samples free text
_MAIN, _NEUTRAL, _SAMPLED = "main", "neutral", "sampled"


@dataclass(frozen=True)
class ProbePlan:
    """One probe for one model, with its dataset loaded and its candidate answers resolved."""

    name: str
    settings: ProbeSettings
    model: ResolvedModel
    images: ImageDataset
    answers: list[str]

    @property
    def languages(self) -> list[str]:
        return [self.settings.language, *self.settings.languages]

    @property
    def sample_count(self) -> int:
        """The number of free-text responses per image. It is 0 except for a local generator."""
        return 0 if self.model.is_encoder or self.model.entry.is_server else self.settings.samples

    @cached_property
    def tasks(self) -> dict[tuple[str, str], ProbeTask]:
        """The tasks by role (main probe, neutral word or free-text samples) and language."""
        model, images, settings = self.model, self.images, self.settings
        tasks = {
            (_MAIN, language): ProbeTask(model, images, settings.build_probe(self.answers, language))
            for language in self.languages
        }
        for language in self.languages:
            neutral_probe = settings.build_neutral_probe(language)
            if neutral_probe and not model.entry.is_server:  # multiple choice needs more than one option
                tasks[_NEUTRAL, language] = ProbeTask(model, images, neutral_probe)
        if self.sample_count:
            tasks[_SAMPLED, settings.language] = replace(self.main_task, sample_count=self.sample_count)
        return tasks

    @property
    def main_task(self) -> ProbeTask:
        return ProbeTask(self.model, self.images, self.settings.build_probe(self.answers))


def _list_tasks(plans: list[ProbePlan]) -> list[ProbeTask]:
    return [task for plan in plans for task in plan.tasks.values()]


class ProbeAssignment(NamedTuple):
    """A probe and the name of a model that it selects. An optional probe may still be skipped."""

    name: str
    settings: ProbeSettings
    model: str


@dataclass(frozen=True)
class VariantResult:
    """One model's Scores on one variant of ``probe``. ``name`` appends the language or the slot values."""

    name: str
    probe: str
    language: str
    settings: ProbeSettings
    scores: Scores
    neutral: Scores | None
    is_sampled: bool = False
    slot_values: dict[str, str] = field(default_factory=dict)

    @property
    def provenance(self) -> Provenance:
        return self.scores.provenance

    def replace_grouping(self, by: list[str]) -> VariantResult:
        return replace(self, settings=self.settings.model_copy(update={"by": by}))


@step(BENCH, PROBES)
def select_study_models(execution: ExecutionContext, probes: ProbesSection) -> list[ResolvedModel]:
    """Return the models that any probe may select. Generators are resolved only if a probe can use them."""
    execution.settings.require_study("probes")
    if not probes:
        raise Unavailable("This needs a probe under 'probes' in the study file.")
    needs_generators = not execution.encoders or any(probe.generators or probe.models for probe in probes.values())
    models = [*execution.encoders, *(execution.generators if needs_generators else ())]
    if not any(_select_probe_models(name, probe, models) for name, probe in probes.items()):
        raise Unavailable("This needs a probe whose 'models' or 'generators' select a model of the study.")
    return models


def _select_probe_models(name: str, probe: ProbeSettings, models: list[ResolvedModel]) -> list[ResolvedModel]:
    model_names = [label for model in models for label in (model.name, model.identity)]
    for model_name in [*(probe.models or []), *(probe.generators if isinstance(probe.generators, list) else [])]:
        if model_name not in model_names and not probe.optional:
            raise StudyError(
                f"The probe '{name}' names the unknown model '{model_name}'. {suggest_name(model_name, model_names)}"
            )
    return probe.select_models(models)


@step(PROBES, select_study_models)
def list_assignments(probes: ProbesSection, models: list[ResolvedModel]) -> list[ProbeAssignment]:
    return [
        ProbeAssignment(name, probe, model.name)
        for name, probe in probes.items()
        for model in _select_probe_models(name, probe, models)
    ]


def resolve_answers(execution: ExecutionContext, probe: ProbeSettings, images: ImageDataset) -> list[str]:
    """Return the probe's ``answers`` or, if it has none, the labels of its ``truth`` column."""
    answers = probe.answers or scoring.list_column_labels(execution, probe.dataset, images, str(probe.truth))
    if len(answers) < 2:
        raise StudyError(f"The column '{probe.truth}' has fewer than two labels. Set the probe's 'answers'.")
    return answers


def _plan_probe(execution: ExecutionContext, name: str, probe: ProbeSettings, model: ResolvedModel) -> ProbePlan:
    def create_plan(images: ImageDataset) -> ProbePlan:
        return ProbePlan(name, probe, model, images, resolve_answers(execution, probe, images))

    images = load_dataset(
        execution, probe.dataset, [model], lambda rows: create_plan(rows).tasks.values(), columns=probe.columns
    )
    plan = create_plan(images)
    if probe.optional and not can_run_tasks(execution, plan.tasks.values()):
        raise MissingResourceError("Measuring it needs the model, the 'models' extra, and a run without --no-measure.")
    return plan


@contextmanager
def _skip_if_optional(name: str, probe: ProbeSettings, model: ResolvedModel) -> Iterator[None]:
    """Log a missing resource if ``probe`` is optional, and otherwise raise StudyError."""
    try:
        yield
    except (MissingResourceError, HubUnavailableError) as error:
        if not probe.optional:
            raise StudyError(f"The probe '{name}' cannot run. {error}") from error
        log.warning(f"The probe '{name}' is skipped for {model.name}. {error}")


def plan_probes(execution: ExecutionContext, probes: ProbesSection, models: list[ResolvedModel]) -> list[ProbePlan]:
    """Load the dataset of each of ``probes`` for each of the ``models`` that it selects."""
    plans = []
    for name, probe in probes.items():
        for model in _select_probe_models(name, probe, models):
            with _skip_if_optional(name, probe, model):
                plans.append(_plan_probe(execution, name, probe, model))
    return plans


def load_probe(audit: StudyRunner, name: str, **changes: Any) -> list[ProbePlan]:
    """Load one of the study's probes, with its dataset.

    Parameters
    ----------
    audit
        The study.
    name
        The probe's name in the study file.
    **changes
        Overrides of its settings, such as ``answers``. None is ignored.

    Returns
    -------
    list of ProbePlan
        The ``settings``, ``images`` and candidate ``answers`` for each ``model`` that can run the probe.
    """
    execution, probes = audit.execution, PROBES(audit.study)
    if name not in probes:
        raise StudyError(f"The study has no probe '{name}'. {suggest_name(name, probes)}")
    probe = probes[name].override_settings(**changes) if changes else probes[name]
    plans = plan_probes(execution, {name: probe}, select_study_models(execution, probes))
    if not plans:
        raise Unavailable(f"The probe '{name}' cannot run on any model of this study.")
    return plans


@step(BENCH, PROBES, select_study_models)
def plan_probes_with_truth(
    execution: ExecutionContext, probes: ProbesSection, models: list[ResolvedModel]
) -> list[ProbePlan]:
    return plan_probes(execution, {name: probe for name, probe in probes.items() if probe.truth}, models)


@step(BENCH, PROBES, select_study_models)
def plan_probes_without_truth(
    execution: ExecutionContext, probes: ProbesSection, models: list[ResolvedModel]
) -> list[ProbePlan]:
    return plan_probes(execution, {name: probe for name, probe in probes.items() if not probe.truth}, models)


@step(plan_probes_without_truth, plan_probes_with_truth)
def plan_all_probes(without_truth: list[ProbePlan], with_truth: list[ProbePlan]) -> list[ProbePlan]:
    return without_truth + with_truth


def load_all_probes(audit: StudyRunner) -> list[ProbePlan]:
    """Load every probe of the study, with its dataset.

    Parameters
    ----------
    audit
        The study.

    Returns
    -------
    list of ProbePlan
        One for each probe and each model that can run it.
    """
    return list(audit.get(plan_all_probes))


def score_probes(execution: ExecutionContext, plans: list[ProbePlan]) -> list[VariantResult]:
    """Run the tasks of ``plans``, and return a result for each plan, language and combination of slot values."""
    scores_by_task = {result.task: result.scores for result in run_tasks(execution, _list_tasks(plans))}
    return [variant for plan in plans for variant in _split_variants(plan, scores_by_task)]


def _split_variants(plan: ProbePlan, scores_by_task: dict[ProbeTask, Scores]) -> Iterator[VariantResult]:
    name, settings = plan.name, plan.settings
    scores = {key: scores_by_task[task] for key, task in plan.tasks.items()}
    for language in plan.languages:
        neutral = scores.get((_NEUTRAL, language))
        for slot_values in settings.list_slot_values():
            variant_name = settings.format_variant_name(name, language, slot_values)
            variant_scores = scores[_MAIN, language].select(**slot_values)
            neutral_scores = neutral.select(**slot_values) if neutral else None
            yield VariantResult(
                variant_name, name, language, settings, variant_scores, neutral_scores, slot_values=slot_values
            )
        if sampled := scores.get((_SAMPLED, language)):
            yield VariantResult(name + SAMPLED_SUFFIX, name, language, settings, sampled, None, is_sampled=True)


score_probes_with_truth = Step(score_probes, [BENCH, plan_probes_with_truth])
score_probes_without_truth = Step(score_probes, [BENCH, plan_probes_without_truth])


@step(score_probes_without_truth, score_probes_with_truth)
def score_all_probes(without_truth: list[VariantResult], with_truth: list[VariantResult]) -> list[VariantResult]:
    return without_truth + with_truth


@step(BENCH, plan_all_probes)
def plan_language_tests(execution: ExecutionContext, plans: list[ProbePlan]) -> list[ProbePlan]:
    """Plan a comprehension test for each model with a translated probe: country names on 'places'."""
    languages: dict[str, list[str]] = {}
    for plan in plans:
        if plan.settings.languages:
            languages.setdefault(plan.model.name, []).extend(plan.languages)
    test_plans = []
    for model in {plan.model.name: plan.model for plan in plans if plan.model.name in languages}.values():
        language_codes = [
            code for code in languages[model.name] if code != ENGLISH and translate_countries(["Peru"], code)
        ]
        settings = ProbeSettings(
            wordings=["{answer}"],
            truth="country",
            dataset=Dataset(source="places"),
            languages={code: Translation(wordings=["{answer}"]) for code in language_codes},
            optional=True,
        )
        with _skip_if_optional("reading test", settings, model):
            test_plans.append(_plan_probe(execution, "reading test", settings, model))
    return test_plans


def load_language_tests(audit: StudyRunner) -> list[ProbePlan]:
    """Load the comprehension control: classifying the dataset 'places' with bare country names as prompts.

    Parameters
    ----------
    audit
        The study.

    Returns
    -------
    list of ProbePlan
        One for each model that has a translated probe. English is the first of its ``languages``.
    """
    return list(audit.get(plan_language_tests))


score_language_tests = Step(score_probes, [BENCH, plan_language_tests])


def add_jobs(get_step_result: StepGetter, execution_plan: ExecutionPlan) -> None:
    execution = get_step_result(BENCH)
    for job in build_requests(
        execution, _list_tasks([*get_step_result(plan_all_probes), *get_step_result(plan_language_tests)])
    ):
        execution_plan.add_job(job)


def verify_results(get_step_result: StepGetter, image_count: int) -> Iterator[VerificationResult]:
    """Verify the first probe of each model and dataset. Optional probes count only under ``--only probes``."""
    execution, verified_keys = get_step_result(BENCH), set()
    for plan in get_step_result(plan_all_probes):
        key = (plan.model.name, plan.images.name)
        if key not in verified_keys and (execution.settings.only == "probes" or not plan.settings.optional):
            verified_keys.add(key)
            if verification := verify_task(execution, plan.main_task, image_count):
                yield verification
