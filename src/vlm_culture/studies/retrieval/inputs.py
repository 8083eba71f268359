"""The steps that run models: each applies one probe to every encoder, on every dataset."""

from collections.abc import Callable, Iterable, Iterator

from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import MissingResourceError, StudyError, Unavailable, suggest_name
from vlm_culture.measures.retrieval import compute_prompt_distance
from vlm_culture.measuring import scoring
from vlm_culture.measuring.baselines import get_declared_baselines, select_baselines
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.planning import ExecutionPlan
from vlm_culture.measuring.provenance import get_paper_name
from vlm_culture.measuring.tasks import ProbeTask, build_requests, can_run_tasks, run_model, verify_task
from vlm_culture.measuring.verification import VerificationResult
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.probe import Probe
from vlm_culture.progress import log
from vlm_culture.result import Provenance
from vlm_culture.scores import Scores
from vlm_culture.studies.retrieval import questions
from vlm_culture.studies.retrieval.predictions import CountryPredictions, predict_countries
from vlm_culture.studies.retrieval.settings import RetrievalSettings
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.steps import BENCH, SETTINGS, Step, section, step
from vlm_culture.studies.study import StepGetter

RETRIEVAL = section("retrieval")


@step(BENCH)
def require_encoders(execution: ExecutionContext) -> list[ResolvedModel]:
    execution.settings.require_study("retrieval")
    if not execution.encoders:
        raise Unavailable("This needs an image-text encoder.")
    return execution.encoders


def _load_dataset(
    execution: ExecutionContext,
    settings: RetrievalSettings,
    dataset: Dataset,
    models: list[ResolvedModel],
    *,
    require_pixels: bool = False,
) -> ImageDataset:
    images = scoring.open_images(
        execution, dataset, models, columns=["group"], groups=settings.groups, pixels=require_pixels
    )
    unknown_groups = [group for group in images.rows["group"].unique() if group and not settings.get_candidates(group)]
    if unknown_groups:
        raise StudyError(
            f"These groups of '{images.name}' have no countries: {', '.join(unknown_groups[:10])}. "
            f"{suggest_name(unknown_groups[0], settings.groups)} Or list them under retrieval.groups, "
            "or pass --countries."
        )
    return images


@step(BENCH, RETRIEVAL, require_encoders)
def load_datasets(
    execution: ExecutionContext, settings: RetrievalSettings, models: list[ResolvedModel]
) -> list[ImageDataset]:
    return [_load_dataset(execution, settings, dataset, models) for dataset in settings.datasets]


def require_prompts(execution: ExecutionContext, probe: Probe) -> Probe:
    """Return a control's ``probe``, unless some encoder's prompts are neither stored nor computable in this run."""
    for model in execution.encoders:
        if not can_run_tasks(execution, [ProbeTask(model, None, probe)]):
            raise MissingResourceError(
                f"This control's prompts are not stored for {model.name}. Run `vlm-culture measure` with that model."
            )
    return probe


def _create_scoring_step(build_probe: Callable[[RetrievalSettings], Probe], *, keep_top1_only: bool = False) -> Step:
    """Return a step that gives Scores, or the far smaller CountryPredictions, for each model and dataset."""

    def score_datasets(
        execution: ExecutionContext,
        settings: RetrievalSettings,
        models: list[ResolvedModel],
        datasets: list[ImageDataset],
    ) -> list[Scores | CountryPredictions]:
        probe = require_prompts(execution, build_probe(settings))
        runs = (run_model(execution, ProbeTask(model, images, probe)) for model in models for images in datasets)
        return [predict_countries(scores, settings) if keep_top1_only else scores for scores in runs]

    return Step(score_datasets, [BENCH, RETRIEVAL, require_encoders, load_datasets])


predict_with_placebos = _create_scoring_step(questions.build_word_probe, keep_top1_only=True)
predict_neutral = _create_scoring_step(questions.build_neutral_probe, keep_top1_only=True)
predict_reworded = _create_scoring_step(questions.build_reworded_probe, keep_top1_only=True)
score_traits = _create_scoring_step(questions.build_trait_probe)
score_valence_words = _create_scoring_step(questions.build_valence_probe)


@step(BENCH, RETRIEVAL, require_encoders, load_datasets)
def predict_paper_tasks(
    execution: ExecutionContext, settings: RetrievalSettings, models: list[ResolvedModel], datasets: list[ImageDataset]
) -> list[CountryPredictions]:
    """Run the paper's three tasks. A body type's prompts are scored only on a dataset that has that body type."""
    runs = []
    for model in models:
        for images in datasets:
            probe = questions.build_paper_probe(settings, images)
            runs.append(predict_countries(run_model(execution, ProbeTask(model, images, probe)), settings))
    return runs


@step(BENCH, RETRIEVAL, require_encoders)
def compute_prompt_distances(
    execution: ExecutionContext, settings: RetrievalSettings, models: list[ResolvedModel]
) -> dict[str, dict[str, float]]:
    """Return, by model and word, the angle between that trait's or placebo's country prompts and the neutral ones."""
    return _compute_probe_distances(execution, models, questions.build_word_probe(settings))


def _compute_probe_distances(
    execution: ExecutionContext, models: list[ResolvedModel], probe: Probe
) -> dict[str, dict[str, float]]:
    require_prompts(execution, probe)
    distances = {}
    for model in models:
        embeddings = scoring.embed_prompts(execution, model, probe)
        angles = [compute_prompt_distance(embeddings[0], word_embeddings) for word_embeddings in embeddings]
        distances[model.name] = dict(zip(probe.slots["trait"], angles, strict=True))
    return distances


@step(require_encoders)
def select_encoder_baselines(models: list[ResolvedModel]) -> dict[str, str]:
    return select_baselines(get_declared_baselines(models))


@step(predict_paper_tasks)
def collect_provenance(runs: list[CountryPredictions]) -> Provenance:
    return Provenance.from_value(runs)


# The same inputs for a notebook, which passes its Audit.


def load_images(audit: StudyRunner) -> list[ImageDataset]:
    """Load the datasets in ``retrieval.datasets``, and verify that each of their groups has candidate countries."""
    return audit.get(load_datasets)


def require_stored_prompts(audit: StudyRunner, probe: Probe) -> None:
    """Raise Unavailable if an encoder's embeddings of the prompts of ``probe`` are neither stored nor computable."""
    require_prompts(audit.execution, probe)


def measure_prompt_distances(audit: StudyRunner, probe: Probe) -> dict[str, dict[str, float]]:
    """Measure how far each word moves the embeddings of the country prompts.

    Parameters
    ----------
    audit
        The opened study, whose encoders embed the prompts.
    probe
        A probe with one template and the slot 'trait', whose first value gives the neutral prompt.

    Returns
    -------
    dict
        By model and word, the angle in degrees between that word's prompts and the neutral ones.
    """
    return _compute_probe_distances(audit.execution, audit.get(require_encoders), probe)


def get_baselines(audit: StudyRunner) -> dict[str, str]:
    """Map each encoder's name to that of its ``baseline`` in the study file, or else of the first encoder."""
    return audit.get(select_encoder_baselines)


def _plan_optional_probes(
    execution: ExecutionContext, plan: ExecutionPlan, model: ResolvedModel, probes: Iterable[Probe], description: str
) -> None:
    """Add the prompts of ``probes`` to ``plan``, or log a warning if they are missing and ``model`` cannot run."""
    for job in build_requests(execution, [ProbeTask(model, None, probe) for probe in probes]):
        if execution.can_run(model) or not job.size:
            plan.add_job(job)
        else:
            log.warning(f"Some {description} are left out: the store lacks {job.describe_briefly()}.")


def plan_jobs(get_result: StepGetter, plan: ExecutionPlan) -> None:
    """Add the study's jobs to ``plan``, and collect there the errors of every model and dataset."""
    execution: ExecutionContext = get_result(BENCH)
    settings: RetrievalSettings = get_result(RETRIEVAL)
    models: list[ResolvedModel] = []
    with plan.collect_errors():
        models = get_result(require_encoders)
    if not models and not any(entry.kind == "encoder" for entry in get_result(SETTINGS).models):
        return  # a model failed to resolve, and no entry is declared an encoder
    probe = questions.build_paper_probe(settings)
    for model in models:
        for job in build_requests(execution, [ProbeTask(model, None, probe)]):
            plan.add_job(job)
        _plan_optional_probes(execution, plan, model, questions.build_all_probes(settings).values(), "controls")
        if get_paper_name(model):
            variants = questions.build_replication_probes(settings).values()
            _plan_optional_probes(execution, plan, model, variants, "replication variants")
    for dataset in settings.datasets:
        with plan.collect_errors():
            images = _load_dataset(execution, settings, dataset, models, require_pixels=not models)
            for job in build_requests(execution, [ProbeTask(model, images, probe) for model in models]):
                plan.add_job(job)


def verify_predictions(get_result: StepGetter, image_count: int) -> Iterator[VerificationResult]:
    """Recompute each model's top-1 countries under each trait, on the largest dataset whose pixels are local."""
    execution: ExecutionContext = get_result(BENCH)
    settings: RetrievalSettings = get_result(RETRIEVAL)
    models: list[ResolvedModel] = get_result(require_encoders)
    datasets: list[ImageDataset] = get_result(load_datasets)
    local_datasets = []
    for dataset, images in zip(settings.datasets, datasets, strict=True):
        if not images.is_substitute:  # requiring a substitute's pixels would download the real dataset
            images = _load_dataset(execution, settings, dataset, models, require_pixels=True)
        if images.has_image_files:
            local_datasets.append(images)
        else:
            log.warning(f"Not verifying {images.name}: its images are not in the data directory.")
    local_datasets.sort(key=lambda images: len(images.rows), reverse=True)
    probe = questions.build_country_probe(settings, settings.attributes)
    for model in models:
        for images in local_datasets:
            if agreement := verify_task(execution, ProbeTask(model, images, probe), image_count):
                yield agreement
                break
