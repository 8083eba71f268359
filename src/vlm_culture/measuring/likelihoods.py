"""Score a probe's candidate completions by their log-likelihood under a local generator."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from vlm_culture.datasets.images import ImageReference
from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.errors import StudyError
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.jobs import Job
from vlm_culture.measuring.provenance import build_data_note, build_model_note, describe_image_tiling
from vlm_culture.models.loading import load_model
from vlm_culture.models.protocols import Scorer, ScoreRequest
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.probe import CandidateCompletions, Probe
from vlm_culture.result import Provenance
from vlm_culture.scores import Scores
from vlm_culture.store import Spec, compute_hash

KIND = "likelihoods"
NO_IMAGE = ""

ProbeInput = tuple[ImageDataset | None, Probe]  # None for a text-only probe


class LikelihoodJob(Job):
    kind = KIND

    @property
    def size(self) -> int:
        return sum(len(request.replies) for request in self.items)

    def get_example_texts(self) -> list[str]:
        return list(dict.fromkeys(text for completions in self.items[0].replies for text in completions.texts))

    def get_images(self) -> list[ImageReference]:
        return [request.image for request in self.items if request.image]

    def compute_rows(self) -> Iterator[pa.Table]:
        scorer: Scorer = load_model(self.model)
        for request, log_probabilities in zip(self.items, scorer.score(self.items), strict=True):
            if not all(np.isfinite(scores).all() for scores in log_probabilities):
                raise StudyError(
                    f"{self.model.name} returned NaN or infinite log-probabilities. Try a higher 'precision'."
                )
            keys = [_build_key(request.key, completions) for completions in request.replies]
            yield pa.table({"key": keys, "scores": pa.array(log_probabilities, pa.list_(pa.float32()))})


def build_likelihood_spec(model: ResolvedModel) -> Spec:
    return {"model": model.spec}


def _sort_completions(completions: CandidateCompletions) -> CandidateCompletions:
    """Sort the texts as the store does, so that keys do not depend on the order of the answers."""
    return replace(completions, texts=tuple(sorted(completions.texts)))


def _build_key(image_key: str, completions: CandidateCompletions) -> str:
    return f"{image_key}:{_hash_completions(completions)}"


@lru_cache(maxsize=4096)
def _hash_completions(completions: CandidateCompletions) -> str:
    return compute_hash(astuple(_sort_completions(completions)))[:16]


def create_likelihood_job(
    execution: ExecutionContext, model: ResolvedModel, inputs: Iterable[ProbeInput], *, include_stored: bool = False
) -> LikelihoodJob:
    """Return the job for the missing scores, with one request per image. Each probe is also scored with no image."""
    stored_keys = set() if include_stored else execution.store.read_keys(KIND, build_likelihood_spec(model))
    missing: dict[str, dict[CandidateCompletions, None]] = {}
    references: dict[str, ImageReference] = {}
    reused_keys: set[str] = set()
    for dataset, probe in inputs:
        image_keys = [NO_IMAGE, *(dataset.rows["image"] if dataset else ())]
        for completions in map(_sort_completions, probe.build_completions()):
            for image_key in image_keys:
                if (key := _build_key(image_key, completions)) in stored_keys:
                    reused_keys.add(key)
                else:
                    missing.setdefault(image_key, {})[completions] = None
        if dataset:
            references |= {reference.key: reference for reference in dataset.get_image_references(missing)}
    requests = [
        ScoreRequest(image_key, references.get(image_key), tuple(completions))
        for image_key, completions in missing.items()
    ]
    return LikelihoodJob(model, build_likelihood_spec(model), requests, len(reused_keys), frozenset(reused_keys))


def read_likelihoods(
    execution: ExecutionContext, model: ResolvedModel, image_keys: Sequence[str], probe: Probe
) -> np.ndarray:
    """Read stored log-probabilities.

    Parameters
    ----------
    execution
        The run's execution context.
    model
        A local generator.
    image_keys
        The images' hashes, or ``NO_IMAGE``.
    probe
        The probe whose candidate completions were scored.

    Returns
    -------
    numpy.ndarray
        Shape (images, answers, templates).
    """
    variants = probe.build_completions()
    keys = [[_build_key(image_key, completions) for image_key in image_keys] for completions in variants]
    stored_scores = execution.store.read_rows(
        KIND, build_likelihood_spec(model), [key for variant_keys in keys for key in variant_keys]
    )["scores"]
    values = []
    for completions, variant_keys in zip(variants, keys, strict=True):
        column_by_text = {text: column for column, text in enumerate(sorted(completions.texts))}
        values.append(
            np.stack(stored_scores[variant_keys].tolist())[:, [column_by_text[text] for text in completions.texts]]
        )
    return np.stack(values, axis=-1)


def score_likelihoods(execution: ExecutionContext, model: ResolvedModel, dataset: ImageDataset, probe: Probe) -> Scores:
    """Return the log-probability of each candidate completion for each image, computing those that are missing."""
    execution.run_jobs([create_likelihood_job(execution, model, [(dataset, probe)])])
    values = read_likelihoods(execution, model, [NO_IMAGE, *dataset.rows["image"]], probe)
    methods = [f"{model.name} is scored by the likelihood of each answer as its reply."]
    methods += describe_image_tiling(model)
    model_note = build_model_note(model, execution.store.list_shards(KIND, build_likelihood_spec(model)))
    return Scores(
        values[1:],
        labels=dataset.labels,
        answers=probe.answers,
        templates=probe.list_variants(),
        text_only_values=values[0],
        provenance=Provenance((model_note,), (build_data_note(dataset),), methods=tuple(methods)),
    )
