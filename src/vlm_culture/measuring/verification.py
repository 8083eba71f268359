"""Recompute a random sample of stored results, and compare it with the store. Nothing is written."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa

from vlm_culture.answers import IMAGE
from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.errors import StudyError
from vlm_culture.measuring import towers
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.generation import build_response_spec, create_generation_job
from vlm_culture.measuring.jobs import ImageEmbeddingJob, Job, PromptEmbeddingJob
from vlm_culture.measuring.likelihoods import NO_IMAGE, create_likelihood_job
from vlm_culture.measuring.scoring import compute_similarity, score
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import Sampling
from vlm_culture.probe import Probe
from vlm_culture.progress import track_progress
from vlm_culture.store import Store, compute_hash, extract_vectors

_REQUIRED_PERCENT = 99
_REQUIRED_RESPONSE_PERCENT = 90  # one near-tie changes the rest of a sampled text
_FLOAT32_TOLERANCE = 1e-3  # above the rounding difference between two devices
_LOW_PRECISION_TOLERANCE = 0.25

_SERVER_SAMPLE_SIZE = 100  # detects a change in 3% of the responses with probability 0.95
_MAX_ATTEMPTS = 3  # batching on the server can flip a near-tie in greedy decoding


@dataclass(frozen=True)
class VerificationResult:
    """A row of the ``verify`` table: ``same`` of ``compared`` results match, and ``required`` percent must."""

    model: str
    what: str
    images: int
    compared: int
    same: int
    required: float


def verify_predictions(
    execution: ExecutionContext, model: ResolvedModel, dataset: ImageDataset, probe: Probe, image_count: int
) -> VerificationResult | None:
    """Compare an encoder's top-1 predictions on ``image_count`` stored images. Return None if none can be loaded."""
    model = replace(model, entry=model.entry.model_copy(update={"mitigation": None}))  # stored embeddings have none
    stored_images = towers.find_stored_keys(execution, model, "images", set(dataset.rows["image"]))
    sample = _sample_images(dataset, stored_images, image_count)
    if sample is None:
        return None
    expected = score(execution, model, sample, probe).values.argmax(axis=1)
    image_job = ImageEmbeddingJob(model, model.spec, sample.get_image_references(sample.rows["image"]))
    prompt_job = PromptEmbeddingJob(model, model.spec, list(chain.from_iterable(probe.build_prompts())))
    image_vectors, prompt_vectors = (extract_vectors(_recompute_rows(job)) for job in (image_job, prompt_job))
    similarities = compute_similarity(image_vectors, prompt_vectors[:, 0])
    actual = similarities.reshape(len(expected), -1, len(probe.answers)).argmax(axis=-1)
    return _summarize_matches(model, "winners", len(expected), expected == actual, _REQUIRED_PERCENT)


def verify_likelihoods(
    execution: ExecutionContext, model: ResolvedModel, dataset: ImageDataset, probe: Probe, image_count: int
) -> VerificationResult | None:
    """Compare a generator's log-likelihoods on ``image_count`` stored images. Return None if none can be loaded."""
    missing_images = {request.key for request in create_likelihood_job(execution, model, [(dataset, probe)]).items}
    sample = _sample_images(dataset, set(dataset.rows["image"]) - missing_images, image_count)
    if sample is None or NO_IMAGE in missing_images:
        return None
    job = create_likelihood_job(execution, model, [(sample, probe)], include_stored=True)
    expected, actual = _read_and_recompute(execution.store, job, "scores")
    differences = np.abs(np.concatenate(actual.tolist()) - np.concatenate(expected.tolist()))
    tolerance = _FLOAT32_TOLERANCE if model.entry.precision == "float32" else _LOW_PRECISION_TOLERANCE
    return _summarize_matches(model, job.kind, len(sample.rows), differences < tolerance, _REQUIRED_PERCENT)


def verify_responses(
    execution: ExecutionContext,
    model: ResolvedModel,
    sampling: Sampling,
    dataset: ImageDataset,
    questions: pd.DataFrame,
    image_count: int,
) -> VerificationResult | None:
    """Generate the stored responses to a random sample of images again, and compare the texts.

    Parameters
    ----------
    execution, model, sampling, dataset, questions
        As in ``create_generation_job``. ``questions`` also has the column ``mode``.
    image_count
        The sample size.

    Returns
    -------
    VerificationResult or None
        None if no response is stored.
    """
    stored_keys = execution.store.read_keys("responses", build_response_spec(model, sampling, execution.settings.seed))
    questions = questions[(questions["mode"] == IMAGE) & questions["key"].isin(stored_keys)]
    sampled_images = np.random.default_rng().permutation(list(questions["image"].unique()))[:image_count]
    if not len(sampled_images):
        return None
    questions = questions[questions["image"].isin(sampled_images)]
    job = create_generation_job(execution, model, sampling, dataset, questions, include_stored=True)
    expected, actual = _read_and_recompute(execution.store, job, "text")
    is_match = (expected == actual).to_numpy()
    return _summarize_matches(model, job.kind, len(sampled_images), is_match, _REQUIRED_RESPONSE_PERCENT)


def verify_stored_responses(jobs: Sequence[Job], store: Store, seed: int) -> None:
    """Send a sample of the stored questions again, and raise StudyError unless every response is reproduced.

    Parameters
    ----------
    jobs
        One server's greedy ``Generate`` jobs for one probe, including the questions that are already stored.
    store
        The store whose responses are verified. Nothing is written to it.
    seed
        The seed of the sample.
    """
    for job in jobs:
        keys = [question.key for request in job.items for question in request.questions]
        stored_keys = store.read_keys(job.kind, job.spec).intersection(keys)
        sampled_keys = sorted(stored_keys, key=lambda key: compute_hash([key, seed]))[:_SERVER_SAMPLE_SIZE]
        if not sampled_keys:
            continue
        expected_texts = {
            row["key"]: row["text"]
            for batch in store.scan_rows(job.kind, job.spec, sampled_keys)
            for row in batch.to_pylist()
        }
        if changed_count := _count_changed_responses(job, expected_texts):
            raise StudyError(
                f"The server for '{job.model.name}' does not reproduce {changed_count} of {len(sampled_keys)} stored "
                f"responses in {_MAX_ATTEMPTS} attempts: its model has changed, or it is not deterministic. Give the "
                "model a new 'revision' in the study, or use an empty --store, to measure it again."
            )


def _count_changed_responses(job: Job, expected_texts: dict[str, str | None]) -> int:
    """Return how many of ``expected_texts``, by question key, no attempt reproduces. A blocked response is None."""
    pending_keys = set(expected_texts)
    for _ in range(_MAX_ATTEMPTS):
        responses = _recompute_rows(_select_questions(job, pending_keys)).to_pylist()
        pending_keys -= {row["key"] for row in responses if row["text"] == expected_texts[row["key"]]}
        if not pending_keys:
            break
    return len(pending_keys)


def _select_questions(job: Job, keys: set[str]) -> Job:
    requests = []
    for request in job.items:
        if questions := tuple(question for question in request.questions if question.key in keys):
            requests.append(replace(request, questions=questions))
    return replace(job, items=requests)


def _sample_images(dataset: ImageDataset, image_keys: Collection[str], image_count: int) -> ImageDataset | None:
    """Sample up to ``image_count`` distinct images among ``image_keys``. Return None if none can be loaded."""
    rows = dataset.rows[dataset.rows["image"].isin(image_keys)].drop_duplicates("image")
    if rows.empty or not dataset.has_image_files:
        return None
    return replace(dataset, rows=rows.sample(min(image_count, len(rows))).reset_index(drop=True))


def _recompute_rows(job: Job) -> pa.Table:
    tables = []
    with track_progress(f"{job.label} again", job.size) as advance_progress:
        for _, rows in job.compute_results():
            tables.append(rows)
            advance_progress(len(rows))
    return pa.concat_tables(tables)


def _read_and_recompute(store: Store, job: Job, column: str) -> tuple[pd.Series, pd.Series]:
    """Return the stored and the recomputed values of ``column``, aligned by key."""
    actual = _recompute_rows(job).to_pandas().set_index("key")[column]
    return store.read_rows(job.kind, job.spec, actual.index)[column].reindex(actual.index), actual


def _summarize_matches(
    model: ResolvedModel, result_type: str, image_count: int, is_match: np.ndarray, required_percent: float
) -> VerificationResult:
    return VerificationResult(
        model.name, result_type, image_count, is_match.size, int(is_match.sum()), required_percent
    )
