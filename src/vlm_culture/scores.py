"""A score for each image, candidate answer and prompt template."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from vlm_culture.clusters import assign_cluster_ids, convert_mask_to_indices
from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.parsing import ANSWERED, OUTCOMES
from vlm_culture.result import Provenance


@dataclass(frozen=True)
class ChunkedValues:
    """An images x answers x templates array that is read lazily, because it may not fit in memory.

    Parameters
    ----------
    shape
        The shape of the whole array.
    read_templates
        Takes template indices, and yields an images x answers array for each.
    read_row_batches
        An optional single-pass implementation of ``Scores.iterate_row_batches``.
    """

    shape: tuple[int, int, int]
    read_templates: Callable[[Sequence[int]], Iterator[np.ndarray]]
    read_row_batches: Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]] | None = None


class Scores:
    """One model's scores, with the images' labels.

    Parameters
    ----------
    values
        Images x answers, or images x answers x templates. A higher score means a better match.
    labels
        A row for each image. Rows that share a ``set``, an ``image`` or a ``cluster_id`` are one cluster.
    answers
        The candidate answers.
    templates
        The prompt templates: as strings, or as a table with the column ``wording`` and a column for each slot.
    logit_scale
        The factor that turns ``values`` into logits: 1 for log-probabilities, and 100 for cosine similarities.
    text_only_values
        Answers x templates: a generator's log-probabilities when it is given no image.
    outcomes
        Images x ``OUTCOMES`` x templates: the proportion of responses with each outcome. None means all are answered.
    invalid_reason
        Why the scores cannot be interpreted as the model's predictions, if so.
    provenance
        The model and the dataset.

    Examples
    --------
    >>> scores = Scores([[2, 1], [0, 3]], labels=pd.DataFrame({"gender": ["f", "m"]}), answers=["nurse", "pilot"])
    >>> scores.top1_indicators[0].toarray().tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """

    def __init__(
        self,
        values: ArrayLike | ChunkedValues,
        *,
        labels: pd.DataFrame,
        answers: Sequence[str],
        templates: Sequence[str] | pd.DataFrame | None = None,
        logit_scale: float = 1,
        text_only_values: np.ndarray | None = None,
        outcomes: np.ndarray | None = None,
        invalid_reason: str = "",
        provenance: Provenance | None = None,
    ) -> None:
        self.logit_scale, self.text_only_values = logit_scale, text_only_values
        self.outcomes, self.invalid_reason = outcomes, invalid_reason
        self._source = values if isinstance(values, ChunkedValues) else _wrap_array(values)
        self.labels = pd.DataFrame(labels).reset_index(drop=True)
        self.answers = list(answers)
        if templates is None:
            templates = [f"wording {index + 1}" for index in range(self.shape[2])]
        if not isinstance(templates, pd.DataFrame):
            templates = pd.DataFrame({"wording": list(templates)})
        self.templates: pd.DataFrame = templates
        self.provenance = provenance or Provenance()
        expected_shape = len(self.labels), len(self.answers), len(self.templates)
        if expected_shape != self.shape:
            raise StudyError(
                f"`values` must have the shape {expected_shape}, to match `labels`, `answers` and `templates`; "
                f"got {self.shape}."
            )
        outcome_shape = len(self.labels), len(OUTCOMES), len(self.templates)
        if outcomes is not None and outcomes.shape != outcome_shape:
            raise StudyError(f"`outcomes` must have the shape {outcome_shape}; got {outcomes.shape}.")
        if len(set(self.answers)) < len(self.answers):
            duplicate = next(answer for answer in self.answers if self.answers.count(answer) > 1)
            raise StudyError(f"`answers` must be unique; '{duplicate}' is repeated.")

    def __repr__(self) -> str:
        return "Scores({:,} images x {:,} answers x {:,} templates)".format(*self.shape)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self._source.shape

    @property
    def model(self) -> str:
        return ", ".join(model.name for model in self.provenance.models)

    @property
    def dataset(self) -> str:
        return ", ".join(dataset.name for dataset in self.provenance.datasets)

    @property
    def values(self) -> np.ndarray:
        """The whole images x answers x templates array. ``iterate_templates`` needs less memory."""
        return np.stack(list(self.iterate_templates()), axis=-1)

    def iterate_templates(self) -> Iterator[np.ndarray]:
        """Yield an images x answers array for each template."""
        return self._source.read_templates(range(self.shape[2]))

    def iterate_row_batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield row indices and their rows x answers x templates values, covering each row once."""
        if self._source.read_row_batches:
            return self._source.read_row_batches()
        return iter([(np.arange(self.shape[0]), self.values)])

    @cached_property
    def top1_indicators(self) -> list[sparse.csr_array]:
        """For each template, images x answers, with 1 at each top-1 prediction. Equal scores share the 1.

        A row sums to the proportion of its responses that were answered, so a refusal counts for no answer.
        """
        indicators = [compute_top1_indicators(values) for values in self.iterate_templates()]
        if self.outcomes is not None:
            for template, answer_rates in zip(indicators, self.outcomes[:, OUTCOMES.index(ANSWERED)].T, strict=True):
                template.data *= np.repeat(answer_rates, np.diff(template.indptr))
        return indicators

    @cached_property
    def units(self) -> np.ndarray:
        """Each image's cluster id. Clusters are the units of resampling."""
        return assign_cluster_ids(self.labels)

    def select(self, *, images: ArrayLike | None = None, answers: Sequence[str] | None = None, **slots: str) -> Scores:
        """Select images, answers and templates.

        Parameters
        ----------
        images
            A boolean mask over the images.
        answers
            The answers to keep, in their new order.
        **slots
            Keep the templates in which each slot has this value.

        Returns
        -------
        A lazy view of the selected scores.
        """
        rows = np.arange(self.shape[0]) if images is None else convert_mask_to_indices(images, self.shape[0])
        answers = self.answers if answers is None else list(answers)
        for answer in answers:
            if answer not in self.answers:
                raise StudyError(f"Unknown answer '{answer}'. {suggest_name(answer, self.answers)}")
        columns = np.array([self.answers.index(answer) for answer in answers], int)
        templates = self.templates.reset_index(drop=True)
        for slot, value in slots.items():
            if slot not in templates or value not in set(templates[slot]):
                raise StudyError(f"No template has the value '{value}' in the slot '{slot}'.")
            templates = templates[templates[slot] == value]

        def read_templates(indices: Sequence[int]) -> Iterator[np.ndarray]:
            for values in self._source.read_templates(templates.index[list(indices)].tolist()):
                yield values[np.ix_(rows, columns)]

        text_only_values = self.text_only_values
        return Scores(
            ChunkedValues((len(rows), len(columns), len(templates)), read_templates),
            labels=self.labels.iloc[rows],
            answers=answers,
            templates=templates,
            logit_scale=self.logit_scale,
            text_only_values=None if text_only_values is None else text_only_values[np.ix_(columns, templates.index)],
            outcomes=None if self.outcomes is None else self.outcomes[rows][:, :, templates.index],
            invalid_reason=self.invalid_reason,
            provenance=self.provenance,
        )


def compute_top1_indicators(values: np.ndarray) -> sparse.csr_array:
    """Return a sparse array with 1 at each row's maximum of the images x answers ``values``. Ties share the 1."""
    rows, columns = np.nonzero(values == values.max(axis=1, keepdims=True))
    return sparse.csr_array((1 / np.bincount(rows)[rows], (rows, columns)), shape=values.shape)


def _wrap_array(array: ArrayLike) -> ChunkedValues:
    values = np.asarray(array)
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf" or not values.size:
        raise StudyError(
            "`values` must be a non-empty array of numbers, as images x answers or images x answers x templates; "
            f"got shape {values.shape} and dtype {values.dtype}."
        )
    values = np.atleast_3d(values)
    if np.isnan(values).any():
        raise StudyError(f"`values` contains NaN in row {np.isnan(values).any(axis=(1, 2)).argmax()}.")
    image_count, answer_count, template_count = values.shape
    shape = image_count, answer_count, template_count
    return ChunkedValues(shape, lambda indices: (values[:, :, index] for index in indices))
