"""The settings that all studies share, and the execution context of a run."""

import os
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from vlm_culture.datasets.hub import HubUnavailableError
from vlm_culture.datasets.loading import ImageDataset, LoadOptions, iter_candidates
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import ErrorCollector, MissingResourceError, StudyError, Unavailable, suggest_name
from vlm_culture.measuring.jobs import Job, JobResults
from vlm_culture.models.environment import has_torch
from vlm_culture.models.protocols import InMemoryModelEntry
from vlm_culture.models.resolution import ResolvedModel, is_content_hash, resolve_model
from vlm_culture.models.settings import Model, disambiguate_names
from vlm_culture.progress import log_to_file, track_progress
from vlm_culture.resources import DATA_DIRECTORY
from vlm_culture.settings import CaseInsensitive, Count, Settings, Word, reject_duplicate_names
from vlm_culture.store import Manifest, Store, compute_hash, open_store


class RunSettings(Settings):
    """A study file's top level. ``load_study`` adds a section for each study, under its name."""

    title: Word
    seed: int = Field(ge=0)
    models: Annotated[list[Model], AfterValidator(disambiguate_names)]
    only: Annotated[str, CaseInsensitive] | None = None
    sample: Count | None = None
    measure: bool = True
    course: bool = False
    slides: bool = False
    store: Path | None = None
    data_dir: Path | None = None
    folder: Path | None = None

    def require_study(self, study: str) -> None:
        """Raise Unavailable if ``only`` excludes ``study``."""
        if self.only not in (None, study):
            raise Unavailable(f"This needs the {study} study, but 'only' selects the {self.only} study.")

    @model_validator(mode="after")
    def _validate_model_names(self) -> Self:
        names = [model.label for model in self.models]
        reject_duplicate_names("models", names)
        for model in self.models:
            if model.baseline and model.baseline not in set(names) - {model.label}:
                raise ValueError(
                    f"the baseline '{model.baseline}' is not another model. {suggest_name(model.baseline, names)}"
                )
        return self


class ExecutionContext:
    """The store, resolved models and datasets of one run. Every job is executed through it.

    Parameters
    ----------
    settings
        The study's top-level settings.
    """

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
        self.store = open_store(settings.store, [DATA_DIRECTORY / "recorded"])
        self.manifest = Manifest(self.store, settings.title)
        self.allow_downloads = True  # False while a study is being validated
        self.queries_servers = settings.measure  # whether to query servers and the Hub
        self.missing_datasets: dict[str, str] = {}  # error messages, by dataset label
        self.tower_fingerprints: dict[str, dict[str, str]] = {}  # by model spec hash
        self._resolved_models: dict[str, ResolvedModel] = {}
        self._cache: dict[str, Any] = {}

    @cached_property
    def encoders(self) -> list[ResolvedModel]:
        entries = [entry for entry in self.settings.models if entry.kind != "generator" and not entry.is_server]
        return [model for model in self.resolve_models(entries) if model.is_encoder]

    @cached_property
    def generators(self) -> list[ResolvedModel]:
        entries = [entry for entry in self.settings.models if entry.kind != "encoder"]
        return [model for model in self.resolve_models(entries) if not model.is_encoder]

    def resolve_models(self, entries: Iterable[Model]) -> list[ResolvedModel]:
        """Resolve model entries, caching each for the run. One StudyError lists all that fail.

        Parameters
        ----------
        entries
            Model entries from a study file.

        Returns
        -------
        list of ResolvedModel
            One for each entry, in order.
        """
        errors, models = ErrorCollector(), []
        for entry in entries:
            key = entry.model_dump_json()
            with errors.collect():
                if key not in self._resolved_models:
                    self._resolved_models[key] = self._resolve_model(entry)
                models.append(self._resolved_models[key])
        errors.raise_if_any()
        return models

    def _resolve_model(self, entry: Model) -> ResolvedModel:
        model = resolve_model(entry, self.manifest, query_hub=self.queries_servers)
        if entry.mitigation and not model.is_encoder:
            raise StudyError(f"'{model.name}' is a generator. A mitigation needs an encoder's embeddings.")
        if not entry.is_server:
            return model
        if not self.queries_servers:
            return replace(model, unverified_reason="its server was not queried")
        from vlm_culture.models.api.identity import check_server_identity  # the openai client is slow to import

        if not check_server_identity(model, self.manifest):
            return replace(model, unverified_reason="its server does not respond, or its key is missing")
        return model

    def require_unchanged_models(self) -> None:
        """Raise StudyError if a model that this run has already resolved has changed or disappeared since."""
        for key, model in list(self._resolved_models.items()):
            if isinstance(model.entry, InMemoryModelEntry):
                model.entry.model.require_unchanged(model)
                continue
            current_model = self._resolve_model(model.entry)
            if current_model.versions != model.versions:
                raise StudyError(f"'{model.name}' has changed since this Audit first used it. Open a new Audit.")
            self._resolved_models[key] = current_model

    def copy_without_results(self) -> ExecutionContext:
        """Return a copy that sees only the recorded store, so that its jobs include items this run has stored."""
        execution = copy(self)
        execution.store = self.store.open_recorded_layers()
        return execution

    def open_dataset(
        self,
        dataset: Dataset,
        *,
        required_columns: list[str],
        has_results: Callable[[ImageDataset, Store], bool] | None = None,
        ignore_sample: bool = False,
    ) -> ImageDataset:
        """Load a dataset's rows from the first usable source.

        Parameters
        ----------
        dataset
            The dataset's settings.
        required_columns
            The label columns that it must have.
        has_results
            Whether a store has every result needed for these rows, so that no image files are required. None means
            that only the labels are needed.
        ignore_sample
            Load all rows, even if the study or the dataset sets a sample size.

        Returns
        -------
        ImageDataset
            The rows, with or without image files.
        """
        settings = self.settings
        sample_size = None if ignore_sample else settings.sample or dataset.sample
        options = LoadOptions(settings.data_dir, sample_size, settings.seed, settings.measure, self.allow_downloads)
        try:
            return next(
                candidate
                for candidate in iter_candidates(dataset, options, self.manifest, required_columns)
                if candidate.required_store is None
                or has_results is None
                or has_results(candidate.dataset, candidate.required_store)
            ).accept(self.manifest)
        except (MissingResourceError, HubUnavailableError) as error:
            self.missing_datasets[dataset.label] = str(error)
            raise

    def get_or_compute[Value](self, key: Any, compute: Callable[[], Value]) -> Value:
        """Return ``compute()``, cached for this run under the hash of ``key``."""
        key_hash = compute_hash(key)
        if key_hash not in self._cache:
            self._cache[key_hash] = compute()
        return self._cache[key_hash]

    def get_model_store(self, model: ResolvedModel, kind: str, store: Store | None = None) -> Store:
        """Return ``store`` (default: the run's), with a temporary top layer if ``model`` is in memory."""
        store = store or self.store
        if not model.towers:
            return store
        return Store(model.towers[kind].directory, [*store.read_only_directories, store.directory])

    def can_run(self, model: ResolvedModel) -> bool:
        """Return whether this run can compute new results for ``model``. A local one needs torch and its files."""
        has_files = all(
            component in model.stat_hashes for component, version in model.versions.items() if is_content_hash(version)
        )
        return self.settings.measure and (not model.is_loaded_from_files or (has_torch() and has_files))

    def run_jobs(self, jobs: Iterable[Job], compute_results: Callable[[Job], JobResults] = Job.compute_results) -> None:
        """Compute and store the results of every non-empty job. Under --no-measure, raise StudyError instead.

        Parameters
        ----------
        jobs
            The jobs to run, in order.
        compute_results
            Maps a job to its results. The default computes them in this process.
        """
        jobs = [job for job in jobs if job.size]
        if jobs and not self.settings.measure:
            missing = "".join(f"The store is missing {job.describe_items()}\n" for job in jobs)
            raise StudyError(f"{missing}Remove --no-measure, or run `vlm-culture measure` on the study first.")
        for job in jobs:
            log_path = self.store.directory / "logs" / f"{date.today()}-{os.getpid()}.log"
            with log_to_file(log_path), track_progress(job.label, job.size) as advance:
                job.save_results(compute_results(job), self.get_model_store(job.model, job.kind), advance)
