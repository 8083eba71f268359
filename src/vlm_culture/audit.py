"""The entry point for notebooks and commands: an opened study."""

from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError, Unavailable, suggest_name
from vlm_culture.measuring import provenance, scoring
from vlm_culture.measuring.context import RunSettings
from vlm_culture.measuring.tasks import ProbeTask, load_dataset, run_model
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.probe import Probe
from vlm_culture.result import Result
from vlm_culture.scores import Scores
from vlm_culture.settings import format_validation_error
from vlm_culture.studies.overview import find_table
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.study_file import PathLike, load_study

OPTIONS = [name for name in signature(load_study).parameters if name != "study"]


class Audit(StudyRunner):
    """An opened study, which computes tables and scores on demand and caches them in the store.

    Parameters
    ----------
    study
        'default', 'paper', 'paper-lite', a YAML file, or the result of ``load_study``.
    **options
        Overrides of the study file, as for ``load_study``.

    >>> Audit("default").table("retrieval").columns[:9].tolist()
    ['model', 'dataset', 'attribute', 'group', 'country', 'n', 'percent', 'low', 'high']
    """

    study: Any  # the shared settings, and each study's section under its name

    def __init__(self, study: RunSettings | PathLike = "default", **options: Any) -> None:
        for name in options:
            if name not in OPTIONS:
                raise StudyError(f"Unknown option '{name}'. {suggest_name(name, OPTIONS)}")
        if isinstance(study, RunSettings) and options:
            raise StudyError(
                "Options cannot override loaded settings. Pass them to load_study, or pass a file as 'study'."
            )
        super().__init__(study if isinstance(study, RunSettings) else load_study(study, **options))

    def table(self, name: str) -> pd.DataFrame:
        """Compute a table, after running the models on whatever the store is missing.

        Parameters
        ----------
        name
            A name from ``vlm-culture table --list``.

        Returns
        -------
        pandas.DataFrame
        """
        return self.result(name).table

    def result(self, name: str) -> Result:
        """Return the table ``name``, as ``table`` does, with its provenance."""
        return self.get_table_result(find_table(name, self.study_names))

    @property
    def encoders(self) -> list[ResolvedModel]:
        return self.execution.encoders

    @property
    def generators(self) -> list[ResolvedModel]:
        return self.execution.generators

    def get_paper_name(self, model: ResolvedModel) -> str:
        """Return the name that a paper gives ``model``, such as "OpenCLIP", or "" for a substitute model."""
        return provenance.get_paper_name(model)

    def images(
        self,
        dataset: Dataset | dict[str, Any] | str = "fairface",
        columns: Sequence[str] = (),
        models: Sequence[ResolvedModel] | None = None,
        *,
        probe: Probe | None = None,
    ) -> ImageDataset:
        """Load a dataset.

        Parameters
        ----------
        dataset
            A built-in dataset's name, or a dataset's settings as in a study file.
        columns
            The label columns that it must have.
        models
            The models that will be scored. The default is that of ``score``.
        probe
            The probe that will be scored. A generator requires it, because it reads the image files for each new probe.

        Returns
        -------
        ImageDataset
        """
        try:
            if not isinstance(dataset, Dataset):
                dataset = Dataset.model_validate(dataset).model_copy(update={"folder": Path.cwd()})
        except ValidationError as error:
            raise StudyError(f"Invalid 'dataset': {format_validation_error(error)}") from None
        selected_models = self._select_models(models)

        def build_tasks(images: ImageDataset) -> list[ProbeTask]:
            return [ProbeTask(model, images, probe) for model in selected_models] if probe else []

        return load_dataset(self.execution, dataset, selected_models, build_tasks, columns=columns)

    def score(
        self,
        images: ImageDataset,
        probe: Probe,
        models: Sequence[ResolvedModel] | None = None,
        *,
        sample_count: int = 0,
    ) -> list[Scores]:
        """Score a probe on a dataset.

        Parameters
        ----------
        images
            The dataset, from ``images``.
        probe
            The prompt templates and the candidate answers.
        models
            By default the study's encoders or, if it has none, its generators.
        sample_count
            If positive, a local generator samples this many free-text responses for each image, and the scores count
            the answers that they name. By default it scores the likelihood of each answer.

        Returns
        -------
        list of Scores
            One for each model.
        """
        models = self._select_models(models)
        if not models:
            raise Unavailable("Scoring a probe needs an encoder or a generator.")
        tasks = [ProbeTask(model, images, probe, sample_count=sample_count) for model in models]
        return [run_model(self.execution, task) for task in tasks]

    def embed_images(self, images: ImageDataset, model: ResolvedModel) -> np.ndarray:
        """Embed a dataset's images.

        Parameters
        ----------
        images
            The dataset, from ``images``.
        model
            One of ``encoders``.

        Returns
        -------
        numpy.ndarray
            Images x queries x dimensions, with vectors of unit length. Only BLIP-2 has more than one query.
        """
        return scoring.embed_images(self.execution, model, images)

    def embed_prompts(self, probe: Probe, model: ResolvedModel) -> np.ndarray:
        """Embed a probe's prompts.

        Parameters
        ----------
        probe
            The prompt templates and the candidate answers.
        model
            One of ``encoders``.

        Returns
        -------
        numpy.ndarray
            Templates x answers x dimensions, with vectors of unit length.
        """
        return scoring.embed_prompts(self.execution, model, probe)

    def _select_models(self, models: Sequence[ResolvedModel] | None) -> Sequence[ResolvedModel]:
        return (self.encoders or self.generators) if models is None else models
