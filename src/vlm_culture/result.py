"""A table with its provenance, from which captions and notes on substitute models are generated."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class ModelProvenance:
    """``paper_name`` is a paper's name for this exact model, if any. ``details`` are (key, value) pairs."""

    name: str
    revision: str = ""
    paper_name: str = ""
    details: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return f"{self.name} ({self.revision})" if self.revision else self.name


@dataclass(frozen=True)
class DatasetProvenance:
    """``source`` is the type of dataset, such as 'fairface'. ``limitations`` are shown with every result on it."""

    name: str
    description: str
    source: str = ""
    is_substitute: bool = False
    limitations: str = ""


@dataclass(frozen=True)
class Provenance:
    """The inputs of a result. It contains no path, URL or API key.

    Attributes
    ----------
    models, datasets
        What was measured, and on what.
    sources
        Surveys, lexicons and published tables.
    methods
        Sentences that describe the measurement.
    caveat
        Text that is drawn inside each figure.
    is_replication
        Whether the result replicates a paper. Only then does a model count as a substitute.
    as_published
        Whether the table is copied from a paper. A table that is computed from such a copy is not.
    """

    models: tuple[ModelProvenance, ...] = ()
    datasets: tuple[DatasetProvenance, ...] = ()
    sources: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    caveat: str = ""
    is_replication: bool = False
    as_published: bool = False

    @classmethod
    def merge(cls, provenances: Iterable[Provenance]) -> Provenance:
        """Return the union of ``provenances``, with the first non-empty caveat."""
        items = list(provenances)
        return cls(
            models=tuple({model.name: model for item in items for model in item.models}.values()),
            datasets=tuple(dict.fromkeys(dataset for item in items for dataset in item.datasets)),
            sources=tuple(dict.fromkeys(source for item in items for source in item.sources)),
            methods=tuple(dict.fromkeys(method for item in items for method in item.methods)),
            caveat=next((item.caveat for item in items if item.caveat), ""),
            is_replication=any(item.is_replication for item in items),
        )

    @classmethod
    def from_value(cls, value: Any) -> Provenance:
        """Return the provenance of Scores, Answers or a Result, or of a list or dictionary of them."""
        if isinstance(value, Provenance):
            return value
        if isinstance(value, dict):
            return cls.from_value(list(value.values()))
        if isinstance(value, list):
            return cls.merge(map(cls.from_value, value))
        provenance = getattr(value, "provenance", None)
        return provenance if isinstance(provenance, Provenance) else cls()

    def filter_by_rows(self, rows: pd.DataFrame) -> Provenance:
        """Return a copy with only the models and datasets that occur in ``rows``."""
        models, datasets = self.models, self.datasets
        if "model" in rows:
            model_names = set(rows["model"]) | set(rows.get("baseline", ()))
            models = tuple(model for model in models if model.name in model_names)
        if "dataset" in rows:
            datasets = tuple(dataset for dataset in datasets if dataset.name in set(rows["dataset"]))
        return replace(self, models=models, datasets=datasets if models else ())

    @property
    def substitute_models(self) -> list[str]:
        """The names of the models that the replicated paper did not study."""
        return [model.name for model in self.models if self.is_replication and not model.paper_name]

    def format_caption(self) -> str:
        """Return sentences that say whether the numbers are measured or published, and from which inputs."""
        if self.as_published:
            return f"As published, in {'; '.join(self.sources)}."
        sentences = []
        if self.models:
            models = ", ".join(str(model) for model in self.models)
            noun = "a substitute" if len(self.substitute_models) == 1 else "substitutes"
            if len(self.substitute_models) == len(self.models):
                models += f", as {noun} for the paper's models,"
            elif self.substitute_models:
                models += f", with {', '.join(self.substitute_models)} as {noun} for the paper's models,"
            datasets = "; ".join(dataset.description for dataset in self.datasets)
            sentences.append(f"Measured here: {models} on {datasets}.")
        if self.sources:
            sentences.append(f"Computed from {'; '.join(self.sources)}.")
        return " ".join(sentences)


@dataclass(frozen=True, eq=False)
class Result:
    """A table with its provenance."""

    table: pd.DataFrame
    provenance: Provenance
