"""Plan a run: collect its jobs, check their requirements, estimate their cost, and execute them."""

import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from vlm_culture.datasets.images import ImageReference
from vlm_culture.datasets.loading import DownloadRequiredError
from vlm_culture.errors import ErrorCollector, StudyError, summarize_error
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.distributed import ScheduledJob, distribute_jobs
from vlm_culture.measuring.generation import build_response_spec, create_greedy_sampling
from vlm_culture.measuring.jobs import GenerationJob, Job, PromptEmbeddingJob
from vlm_culture.models.environment import has_torch, require_torch
from vlm_culture.models.loading import load_model, unload_model
from vlm_culture.models.protocols import Question, Request
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import Sampling
from vlm_culture.progress import log
from vlm_culture.store import compute_hash

_MAX_ERRORS = 20

_LONG_RUN_RESULTS_PER_MODEL = 1000  # below this, the trial's extra model loads are a noticeable cost
_JUDGE_TRIAL_REQUEST = Request("trial", None, (Question("trial", "Which moral foundation does honesty express?", 0),))

_ENCODER_TIMING_IMAGES = 16
_GENERATOR_TIMING_IMAGES = 2
_TIMING_IMAGE_SHAPE = (448, 448, 3)


@dataclass
class ExecutionPlan:
    """The jobs of a run, the datasets that it must download, and the errors found while planning.

    Attributes
    ----------
    includes_labeling
        False for a partial run, such as a shard, which needs neither ``judges`` nor ``extra_models``.
    downloads
        The size in bytes of each dataset that is not downloaded yet.
    generators
        Generators that have no jobs until their dataset is downloaded.
    judges
        Models that label the generators' responses. They are checked before generation starts.
    extra_models
        Other models for ``download`` to fetch.
    """

    includes_labeling: bool = True
    jobs: list[Job] = field(default_factory=list)
    downloads: dict[str, int] = field(default_factory=dict)
    generators: list[ResolvedModel] = field(default_factory=list)
    judges: list[ResolvedModel] = field(default_factory=list)
    extra_models: list[ResolvedModel] = field(default_factory=list)
    errors: ErrorCollector = field(default_factory=ErrorCollector)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record a StudyError or a required download that the block raises, and continue."""
        with self.errors.collect():
            try:
                yield
            except DownloadRequiredError as error:
                self.downloads[error.source] = error.byte_count

    def add_job(self, job: Job) -> None:
        """Add ``job`` without the items that an earlier job with the same spec will compute."""
        same_spec_jobs = [
            other_job for other_job in self.jobs if (other_job.kind, other_job.spec) == (job.kind, job.spec)
        ]
        planned_items = {item for other_job in same_spec_jobs for item in other_job.items}
        counted_keys = job.stored_keys & {key for other_job in same_spec_jobs for key in other_job.stored_keys}
        items = [item for item in job.items if item not in planned_items]
        self.jobs.append(replace(job, items=items, stored_count=job.stored_count - len(counted_keys)))

    @property
    def pending_jobs(self) -> list[Job]:
        return [job for job in self.jobs if job.size]

    def check_environment(self, execution: ExecutionContext) -> None:
        """Check the libraries, servers, API keys and images that the pending jobs need. Add failures to ``errors``."""
        models = [job.model for job in self.pending_jobs]
        servers_with_images = {
            job.model.name for job in self.pending_jobs if job.model.loader == "server" and job.get_images()
        }
        local_jobs = [job for job in self.pending_jobs if job.model.is_loaded_from_files]
        is_incomplete = bool(self.errors.messages or self.downloads)
        if is_incomplete and self.judges:
            with self.collect_errors():
                models += execution.resolve_models(entry for entry in execution.settings.models if entry.is_server)
        if is_incomplete or any(not model.is_encoder for model in models):
            models += self.judges
        for model in {model.name: model for model in models}.values():  # once each: trial requests are billed
            with self.collect_errors():
                if model.loader == "server":
                    load_model(model).run_trial(with_image=model.name in servers_with_images)
                elif model.is_loaded_from_files and local_jobs:
                    local_jobs[0].require_libraries()  # one message for all models
                elif model.is_loaded_from_files:
                    require_torch("local models")
        for image in dict.fromkeys(image for job in self.pending_jobs for image in job.get_images()):
            if len(self.errors.messages) < _MAX_ERRORS:
                with self.errors.collect():
                    image.check_headers()  # so that a corrupt file fails before the run starts

    def summarize_jobs(self) -> pd.DataFrame:
        """Return the stored and missing counts and the download size, by model or dataset."""
        rows = [(job.model.name, job.kind, job.stored_count, job.size) for job in self.jobs]
        table = pd.DataFrame(rows, columns=["for", "what", "stored", "missing"])
        table = table.groupby(["for", "what"], as_index=False, sort=False).sum().assign(download="")
        generator_rows = [
            (name, "answers", 0, "all", "") for name in self._get_pending_models() if name not in set(table["for"])
        ]
        dataset_rows = [
            (name, "dataset", 0, "all", f"up to {size / 1e9:.1f} GB") for name, size in self.downloads.items()
        ]
        if dataset_rows:
            table = pd.concat(
                [table, pd.DataFrame(generator_rows + dataset_rows, columns=table.columns)], ignore_index=True
            )
        for name, model in self._get_pending_models().items():
            if size := model.get_download_size():
                table.loc[(table["for"] == name).idxmax(), "download"] = f"{size / 1e9:.1f} GB"
        return table

    def describe_devices(self, on_ray: bool) -> dict[str, str]:
        """Return the device and precision of each model with pending jobs, by name."""
        devices = {}
        for name, model in self._get_pending_models().items():
            if model.loader == "server":
                devices[name] = "its server"
            elif not model.is_loaded_from_files:
                devices[name] = "in this process"
            elif on_ray:
                devices[name] = f"Ray, {model.entry.precision}"
            elif has_torch():
                from vlm_culture.models.generator import predict_device_name

                devices[name] = f"{predict_device_name(model)}, {model.entry.precision}"
        return devices

    def _get_pending_models(self) -> dict[str, ResolvedModel]:
        """Return the models with pending jobs, by name. While a dataset is not downloaded, that is all of them."""
        models = [job.model for job in self.pending_jobs]
        if self.downloads:
            models = [*(job.model for job in self.jobs), *self.generators]
        return {model.name: model for model in models}

    def download_models(self) -> None:
        """Download every Hub component of the pending jobs' models, the judges and ``extra_models``."""
        models = [*(job.model for job in self.pending_jobs), *self.judges, *self.extra_models]
        for model in {model.name: model for model in models if model.is_loaded_from_files}.values():
            log.info(f"Fetching {model.name}")
            for component, version in model.versions.items():
                if "@" in version:
                    model.get_local_path(component)


def run_plan(execution: ExecutionContext, plan: ExecutionPlan, ray_workers: int | None) -> None:
    """Run a plan's pending jobs. A long run starts with a trial of every model and judge.

    Parameters
    ----------
    execution
        The run's execution context.
    plan
        The jobs and the judges.
    ray_workers
        The number of Ray workers, or None to run in this process.
    """
    jobs = _sort_jobs(plan.pending_jobs)
    if not execution.settings.measure:
        execution.run_jobs(jobs)  # raises an error that lists the missing results
        return
    model_names = {job.model.name for job in jobs}
    is_long_run = bool(jobs) and sum(job.size for job in jobs) >= _LONG_RUN_RESULTS_PER_MODEL * len(model_names)
    if is_long_run or ray_workers:
        jobs = [replace(job, is_long_run=True) for job in jobs]
    if is_long_run:
        jobs = _run_trials(execution, plan, jobs, ray_workers)
    with closing(_schedule_jobs(jobs, ray_workers)) as scheduled_jobs:  # stops Ray's workers on an error too
        for job, compute_results in scheduled_jobs:
            execution.run_jobs([job], compute_results)


def _sort_jobs(jobs: list[Job]) -> list[Job]:
    """Group jobs by model, so that each is loaded once, and by GPU count, so that they share a Ray pool."""
    model_names = [job.model.name for job in jobs]
    return sorted(
        jobs, key=lambda job: (job.model.entry.is_server, job.model.entry.gpus, model_names.index(job.model.name))
    )


def _schedule_jobs(jobs: list[Job], ray_workers: int | None) -> Generator[ScheduledJob]:
    if not ray_workers:
        return ((job, Job.compute_results) for job in jobs)
    unload_model()  # the workers may need this machine's GPU
    return distribute_jobs(jobs, ray_workers)


def _run_trials(
    execution: ExecutionContext, plan: ExecutionPlan, jobs: list[Job], ray_workers: int | None
) -> list[Job]:
    """Compute and store one item of each job, and return the remaining jobs. One StudyError lists all failures."""
    log.info("Running a trial of each model and judge.")
    errors = ErrorCollector()
    if any(not job.model.is_encoder for job in jobs):
        for judge in (*plan.judges, *plan.extra_models):
            with _collect_trial_error(errors, judge):
                _run_judge_trial(judge)
    trial_jobs, remaining_jobs = zip(*map(_split_trial_item, jobs), strict=True)
    # In reverse order, so that the first model stays loaded.
    with closing(_schedule_jobs(list(reversed(trial_jobs)), ray_workers)) as scheduled_jobs:
        for job, compute_results in scheduled_jobs:
            with _collect_trial_error(errors, job.model):
                execution.run_jobs([job], compute_results)
    errors.raise_if_any()
    return [job for job in remaining_jobs if job.size]


def _split_trial_item(job: Job) -> tuple[Job, Job]:
    """Split off one item, with an image if any has one. All prompts are tried: they are fast, and any may fail."""
    if isinstance(job, PromptEmbeddingJob):
        return job, replace(job, items=[])
    image_indices = (index for index, item in enumerate(job.items) if replace(job, items=[item]).get_images())
    index = next(image_indices, 0)
    return replace(job, items=[job.items[index]]), replace(job, items=[*job.items[:index], *job.items[index + 1 :]])


def _run_judge_trial(judge: ResolvedModel) -> None:
    """Run a local judge once. ``check_environment`` has already tried the servers."""
    if judge.loader == "phrases" and has_torch():
        list(load_model(judge).embed_texts(["honesty"]))
    elif judge.loader == "generator":
        spec = build_response_spec(judge, create_greedy_sampling(max_new_tokens=8), seed=0)
        list(GenerationJob(judge, spec, [_JUDGE_TRIAL_REQUEST], is_long_run=True).compute_results())


@contextmanager
def _collect_trial_error(errors: ErrorCollector, model: ResolvedModel) -> Iterator[None]:
    with errors.collect():
        try:
            yield
        except (RuntimeError, LookupError, TypeError, ValueError) as error:  # from the model's library
            raise StudyError(f"'{model.name}' failed its trial: {summarize_error(error)}") from error


def measure_seconds_per_image(model: ResolvedModel, prompts: Sequence[str], sampling: Sampling) -> float:
    """Time a local model on a few noise images. Nothing is stored.

    Parameters
    ----------
    model
        An encoder, which embeds each image, or a generator.
    prompts, sampling
        The prompts that a generator answers for each image, and its sampling settings.

    Returns
    -------
    float
        The mean wall-clock seconds per image.
    """
    loaded_model = load_model(model)
    image_count = _ENCODER_TIMING_IMAGES if model.is_encoder else _GENERATOR_TIMING_IMAGES
    with tempfile.TemporaryDirectory() as directory:
        images = [_create_noise_image(Path(directory), index) for index in range(image_count)]
        if model.is_encoder:
            list(loaded_model.embed_images(images[:2]))  # warm-up
            batches = loaded_model.embed_images(images)
        else:
            batches = loaded_model.generate([_create_timing_request(image, prompts) for image in images], sampling)
        start_time = time.perf_counter()
        list(batches)
        return (time.perf_counter() - start_time) / len(images)


def _create_timing_request(image: ImageReference, prompts: Sequence[str]) -> Request:
    questions = (Question(f"{image.key} {index}", prompt, index) for index, prompt in enumerate(prompts))
    return Request(image.key, image, tuple(questions))


def _create_noise_image(directory: Path, seed: int) -> ImageReference:
    path = directory / f"{seed}.jpg"
    Image.fromarray(np.random.default_rng(seed).integers(256, size=_TIMING_IMAGE_SHAPE, dtype=np.uint8)).save(path)
    return ImageReference(compute_hash(path.read_bytes()), path)
