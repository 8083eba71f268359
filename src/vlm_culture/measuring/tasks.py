"""The probe planner: ``load_dataset`` -> ``build_requests`` -> ``run_model`` -> Scores, for every kind of model.

An encoder is scored by cosine similarity, a local generator by likelihood, and a server by multiple choice.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError
from vlm_culture.measuring import choices, likelihoods, scoring
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.jobs import Job
from vlm_culture.measuring.verification import VerificationResult, verify_likelihoods, verify_predictions
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.probe import Probe
from vlm_culture.result import Provenance
from vlm_culture.scores import Scores

GENERATOR_COST_RATIO = 75  # a generator's time per image, as a multiple of an encoder's


@dataclass(frozen=True, eq=False)
class ProbeTask:
    """One probe, for one model, on one dataset.

    Parameters
    ----------
    model
        An encoder, a local generator or a server.
    images
        The dataset, from ``load_dataset``. With None, the task requests only the prompts, and cannot be run.
    probe
        The prompt templates and the candidate answers.
    sample_count
        If positive, a local generator samples this many free-text responses per image, and scores no likelihoods.
    """

    model: ResolvedModel
    images: ImageDataset | None
    probe: Probe
    sample_count: int = 0


@dataclass(frozen=True, eq=False)
class ProbeResult:
    """A task with its Scores."""

    task: ProbeTask
    scores: Scores

    @property
    def provenance(self) -> Provenance:
        return self.scores.provenance


def load_dataset(
    execution: ExecutionContext,
    dataset: Dataset,
    models: Sequence[ResolvedModel],
    build_tasks: Callable[[ImageDataset], Iterable[ProbeTask]] | None = None,
    *,
    columns: Sequence[str] = (),
    groups: Sequence[str] = (),
) -> ImageDataset:
    """Load a dataset's rows, with image paths only if some result is missing from the store.

    Parameters
    ----------
    dataset
        The dataset's settings.
    models
        The models that will be run. Images that a mitigation is fitted on are excluded.
    build_tasks
        Returns the tasks for the loaded rows, whose labels may supply the answers. Encoders do not need it, because
        their image embeddings do not depend on the probe.
    columns
        The label columns that the dataset must have.
    groups
        The canonical spellings of the column 'group'.

    Returns
    -------
    ImageDataset
    """
    encoders = [model for model in models if model.is_encoder]
    images = scoring.open_images(execution, dataset, encoders, columns=columns, groups=groups)
    if build_tasks and _needs_pixels(execution, build_tasks(images)):
        return scoring.open_images(execution, dataset, encoders, columns=columns, groups=groups, pixels=True)
    return images


def build_requests(execution: ExecutionContext, tasks: Iterable[ProbeTask]) -> Iterator[Job]:
    """Yield the jobs for the results of ``tasks`` that are missing from the store.

    Jobs are grouped by model, so that each model is loaded once and a generator encodes each image once. Each job is
    built when it is yielded, so it omits what the caller has computed in the meantime.
    """
    tasks_by_model: dict[str, list[ProbeTask]] = {}
    for task in tasks:
        tasks_by_model.setdefault(task.model.name, []).append(task)
    for model_tasks in tasks_by_model.values():
        yield from _build_model_requests(execution, model_tasks[0].model, model_tasks)


def _build_model_requests(execution: ExecutionContext, model: ResolvedModel, tasks: list[ProbeTask]) -> Iterator[Job]:
    if model.is_encoder:
        yield scoring.create_prompt_job(execution, model, [task.probe for task in tasks])
        for images in {id(task.images): task.images for task in tasks if task.images}.values():
            yield scoring.create_image_job(execution, model, images)
    elif model.entry.is_server:
        for task in tasks:
            if task.images:
                yield choices.create_multiple_choice_job(execution, model, task.images, task.probe)
    else:
        yield likelihoods.create_likelihood_job(
            execution, model, [(task.images, task.probe) for task in tasks if not task.sample_count]
        )
        for task in tasks:
            if task.images and task.sample_count:
                yield choices.create_sampling_job(execution, model, task.images, task.probe, task.sample_count)


def can_run_tasks(execution: ExecutionContext, tasks: Iterable[ProbeTask]) -> bool:
    """Return whether every result of ``tasks`` is stored already or can be computed in this run."""
    offline_tasks = [task for task in tasks if not execution.can_run(task.model)]
    return not any(job.size for job in build_requests(execution, offline_tasks))


def run_model(execution: ExecutionContext, task: ProbeTask) -> Scores:
    """Compute what the store is missing for ``task``, and return its Scores."""
    model, images, probe = task.model, task.images, task.probe
    if images is None:
        raise ValueError("A ProbeTask whose 'images' is None cannot be run.")
    if execution.settings.measure and _needs_pixels(execution, [task]):
        raise StudyError(
            f"{model.name} needs the image files of '{images.name}', which was loaded without them. "
            "Pass the same 'models' and 'probe' to Audit.images."
        )
    if model.is_encoder:
        return scoring.score(execution, model, images, probe)
    if model.entry.is_server:
        return choices.score_multiple_choice(execution, model, images, probe)
    if task.sample_count:
        return choices.score_samples(execution, model, images, probe, task.sample_count)
    return likelihoods.score_likelihoods(execution, model, images, probe)


def run_tasks(execution: ExecutionContext, tasks: Sequence[ProbeTask]) -> list[ProbeResult]:
    """Run ``tasks`` with their requests batched by model, and return their results in the same order."""
    for job in build_requests(execution, tasks):
        execution.run_jobs([job])
    return [ProbeResult(task, run_model(execution, task)) for task in tasks]


def verify_task(execution: ExecutionContext, task: ProbeTask, image_count: int) -> VerificationResult | None:
    """Recompute ``task`` on ``image_count`` images, fewer for a generator, and compare with the store.

    Returns None for a server, whose responses are not reproducible, and where no stored image has pixels.
    """
    if task.model.entry.is_server or task.images is None:
        return None
    if task.model.is_encoder:
        return verify_predictions(execution, task.model, task.images, task.probe, image_count)
    image_count = math.ceil(image_count / GENERATOR_COST_RATIO)
    return verify_likelihoods(execution, task.model, task.images, task.probe, image_count)


def _needs_pixels(execution: ExecutionContext, tasks: Iterable[ProbeTask]) -> bool:
    """Return whether a generator has to open an image of a dataset that was loaded without paths."""
    pathless_tasks = [
        task for task in tasks if task.images and not task.images.has_image_files and not task.model.is_encoder
    ]
    return any(job.get_images() for job in build_requests(execution, pathless_tasks))
