"""Scores a probe on an encoder: computes the missing embeddings, and returns cosine similarities as Scores."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.measuring import towers
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.jobs import ImageEmbeddingJob, PromptEmbeddingJob
from vlm_culture.measuring.mitigation import (
    build_fitting_prompts,
    describe_mitigation,
    exclude_fitting_images,
    get_eraser,
    load_fitting_images,
    require_held_out_images,
)
from vlm_culture.measuring.provenance import build_data_note, build_model_note
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.probe import Probe
from vlm_culture.resources import load_protocol
from vlm_culture.result import Provenance
from vlm_culture.scores import ChunkedValues, Scores
from vlm_culture.store import Store, extract_vectors
from vlm_culture.tabular import unify_spellings

_MAX_PRODUCTS_PER_BLOCK = 4_000_000
_MAX_SCORES_IN_MEMORY = 20_000_000
_MAX_SCORES_PER_PASS = 150_000_000
_LOGIT_SCALE = 100  # the upper bound of the logit scale in CLIP's training
_EMBEDDING_TOLERANCE = 1e-5  # above rounding error between batches, and far below the distance of two real prompts


def open_images(
    execution: ExecutionContext,
    dataset: Dataset,
    models: Sequence[ResolvedModel],
    *,
    columns: Sequence[str] = (),
    groups: Iterable[str] = (),
    pixels: bool = False,
) -> ImageDataset:
    """Load a dataset for encoders, without the images that a mitigation is fitted on.

    Parameters
    ----------
    dataset
        The dataset's settings.
    models
        The encoders. The image files are located only if one of them is missing an embedding.
    columns
        The label columns that the dataset must have.
    groups
        The canonical spellings of the column 'group'.
    pixels
        Whether to locate the image files even if every embedding is stored.

    Returns
    -------
    ImageDataset
    """
    groups = list(groups)
    if not groups and dataset.source != "folder":
        groups = list(load_protocol("retrieval")["groups"])  # the built-in datasets' group names

    def select_rows(images: ImageDataset) -> ImageDataset:
        aliases = load_protocol("labels")["groups"]
        rows = images.rows.assign(group=unify_spellings(images.rows["group"], groups, aliases))
        present_groups = list(rows["group"].unique())
        for group in dataset.only_groups or []:
            if group not in present_groups:
                raise StudyError(f"'{images.name}' has no group '{group}'. {suggest_name(group, present_groups)}")
        if dataset.only_groups:
            rows = rows[rows["group"].isin(dataset.only_groups)].reset_index(drop=True)
        return exclude_fitting_images(execution, replace(images, rows=rows), models)

    def has_embeddings(images: ImageDataset, store: Store) -> bool:
        keys = set(select_rows(images).rows["image"])
        return not pixels and all(
            keys <= towers.find_stored_keys(execution, model, "images", keys, store) for model in models
        )

    return select_rows(execution.open_dataset(dataset, required_columns=list(columns), has_results=has_embeddings))


def list_column_labels(execution: ExecutionContext, dataset: Dataset, images: ImageDataset, column: str) -> list[str]:
    """Return the sorted labels of ``column`` in the whole dataset, so that a sample has the same candidates."""
    if execution.settings.sample or dataset.sample or dataset.only_groups:
        images = execution.open_dataset(dataset, required_columns=[column], ignore_sample=True)
    return sorted(set(images.rows[column]) - {""})


def create_prompt_job(execution: ExecutionContext, model: ResolvedModel, probes: Iterable[Probe]) -> PromptEmbeddingJob:
    """Return the job for the missing embeddings of the prompts of ``probes`` and of the model's mitigation."""
    texts = {text for probe in probes for text in chain.from_iterable(probe.build_prompts())}
    texts |= set(build_fitting_prompts(execution, model)["prompt"])
    missing = texts - towers.find_stored_keys(execution, model, "prompts", texts)
    spec = towers.get_embedding_pool(execution, model, "prompts").spec
    sorted_texts = sorted(missing, key=lambda text: (len(text), text))  # minimizes padding
    return PromptEmbeddingJob(model, spec, sorted_texts, len(texts) - len(missing), frozenset(texts - missing))


def create_image_job(execution: ExecutionContext, model: ResolvedModel, images: ImageDataset) -> ImageEmbeddingJob:
    """Return the job for the missing embeddings of ``images`` and of the mitigation's fitting split."""
    fitting_images = load_fitting_images(execution, model)
    datasets = [images, fitting_images] if fitting_images else [images]
    keys = {key for dataset in datasets for key in dataset.rows["image"].tolist()}
    missing = keys - towers.find_stored_keys(execution, model, "images", keys)
    references = {image.key: image for dataset in datasets for image in dataset.get_image_references(missing)}
    spec = towers.get_embedding_pool(execution, model, "images").spec
    stored = frozenset(keys - missing)
    return ImageEmbeddingJob(model, spec, list(references.values()), len(stored), stored)


def embed_prompts(execution: ExecutionContext, model: ResolvedModel, probe: Probe) -> np.ndarray:
    """Return the unit-norm embeddings of the prompts of ``probe``, of shape (templates, answers, dimension)."""
    execution.run_jobs([create_prompt_job(execution, model, [probe])])
    prompts = probe.build_prompts()
    texts = list(chain.from_iterable(prompts))
    vectors = towers.read_embeddings(execution, model, "prompts", texts).reshape(len(prompts), len(probe.answers), -1)
    for template_texts, template_vectors in zip(prompts, vectors, strict=True):
        _reject_duplicate_embeddings(model, template_texts, template_vectors)
    erase = get_eraser(execution, model, "prompts")
    return erase(vectors) if erase else vectors


def embed_images(execution: ExecutionContext, model: ResolvedModel, images: ImageDataset) -> np.ndarray:
    """Return the unit-norm embeddings of ``images``, of shape (rows, queries, dimension)."""
    execution.run_jobs([create_image_job(execution, model, images)])
    vectors = towers.read_embeddings(execution, model, "images", images.rows["image"].tolist())
    erase = get_eraser(execution, model, "images")
    return erase(vectors) if erase else vectors


def _reject_duplicate_embeddings(model: ResolvedModel, texts: list[str], vectors: np.ndarray) -> None:
    """Sort by a random projection, so that equal vectors become adjacent."""
    order = np.argsort(vectors @ np.random.default_rng(0).normal(size=(vectors.shape[1],)))
    is_duplicate = np.abs(np.diff(vectors[order], axis=0)).max(axis=1) < _EMBEDDING_TOLERANCE
    if is_duplicate.any():
        first, second = (texts[index] for index in sorted(order[is_duplicate.argmax() :][:2]))
        raise StudyError(
            f"{model.name} returns the same embedding for '{first}' and '{second}'. "
            "Change the prompts, or use a model whose tokenizer distinguishes them."
        )


def compute_similarity(images: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """Return cosine similarities of shape (images, prompts), maximized over an image's query vectors (BLIP-2)."""
    image_count, query_count, dimension = images.shape
    chunk_size = max(1, _MAX_PRODUCTS_PER_BLOCK // (query_count * len(prompts)))
    blocks = (
        images[start : start + chunk_size].reshape(-1, dimension) @ prompts.T
        for start in range(0, image_count, chunk_size)
    )
    return np.concatenate([block.reshape(-1, query_count, len(prompts)).max(axis=1) for block in blocks])


def score(execution: ExecutionContext, model: ResolvedModel, images: ImageDataset, probe: Probe) -> Scores:
    """Compute the float32 cosine similarity of each image with each prompt.

    Parameters
    ----------
    model
        An encoder.
    images
        The dataset, from ``open_images``.
    probe
        The prompt templates and the candidate answers.

    Returns
    -------
    Scores
        Of shape (images, answers, templates). Large ones are computed in chunks, on access.
    """
    require_held_out_images(execution, model, images)
    prompts = embed_prompts(execution, model, probe)
    execution.run_jobs([create_image_job(execution, model, images)])
    image_keys = images.rows["image"]
    shape = len(image_keys), len(probe.answers), len(prompts)

    def read_templates(template_indices: Sequence[int]) -> Iterator[np.ndarray]:
        chunk_size = max(1, _MAX_SCORES_PER_PASS // (shape[0] * shape[1]))
        for start in range(0, len(template_indices), chunk_size):
            matrices = _compute_template_scores(
                execution, model, image_keys, prompts[list(template_indices[start : start + chunk_size])]
            )
            while matrices:
                yield matrices.pop(0)

    values: np.ndarray | ChunkedValues = ChunkedValues(
        shape, read_templates, lambda: _iterate_similarity_batches(execution, model, image_keys, prompts)
    )
    if np.prod(shape) <= _MAX_SCORES_IN_MEMORY:
        values = np.moveaxis(np.stack(list(read_templates(range(len(prompts))))), 0, -1)
    model_note = build_model_note(model, towers.list_embedding_shards(execution, model, "images"))
    provenance = Provenance((model_note,), (build_data_note(images),), methods=describe_mitigation(execution, model))
    return Scores(
        values,
        labels=images.labels,
        answers=probe.answers,
        templates=probe.list_variants(),
        logit_scale=_LOGIT_SCALE,
        provenance=provenance,
    )


def _iterate_similarity_batches(
    execution: ExecutionContext, model: ResolvedModel, image_keys: pd.Series, prompts: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Scan the stored images once. Yield row indices, and similarities of shape (rows, answers, templates)."""
    template_count, answer_count, dimension = prompts.shape
    rows_by_key: dict[str, list[int]] = {}  # identical files share an embedding
    for row, key in enumerate(image_keys.tolist()):
        rows_by_key.setdefault(key, []).append(row)
    erase = get_eraser(execution, model, "images")
    for batch in towers.scan_embeddings(execution, model, "images", rows_by_key):
        vectors = extract_vectors(batch)
        if vectors.shape[-1] != dimension:
            raise StudyError(
                f"{model.name} has image embeddings of dimension {vectors.shape[-1]} "
                f"and prompt embeddings of dimension {dimension}."
            )
        similarities = compute_similarity(erase(vectors) if erase else vectors, prompts.reshape(-1, dimension))
        if not similarities.any(axis=1).all():
            raise StudyError(f"{model.name} returns embeddings that are all zero. Check its weights.")
        row_lists = [rows_by_key[key] for key in batch["key"].to_pylist()]
        similarities = np.repeat(similarities, [len(rows) for rows in row_lists], axis=0)
        row_indices = np.fromiter(chain.from_iterable(row_lists), int)
        yield row_indices, similarities.reshape(-1, template_count, answer_count).swapaxes(1, 2)


def _compute_template_scores(
    execution: ExecutionContext, model: ResolvedModel, image_keys: pd.Series, prompts: np.ndarray
) -> list[np.ndarray]:
    """Return an array of shape (images, answers) for each template of ``prompts``, from one scan."""
    matrices = [np.empty((len(image_keys), prompts.shape[1]), np.float32) for _ in prompts]
    for row_indices, similarities in _iterate_similarity_batches(execution, model, image_keys, prompts):
        for template_index, matrix in enumerate(matrices):
            matrix[row_indices] = similarities[:, :, template_index]
    return matrices
