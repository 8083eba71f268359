"""Fits a model's mitigation on its stored embeddings, and excludes the fitting split from every result."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from vlm_culture.clusters import assign_cluster_ids
from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.errors import StudyError, Unavailable
from vlm_culture.measures import erasers
from vlm_culture.measures.groups import build_groups
from vlm_culture.measuring import towers
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import LEACE, Mitigation
from vlm_culture.probe import Probe
from vlm_culture.store import Store, compute_hash


def load_fitting_images(execution: ExecutionContext, model: ResolvedModel) -> ImageDataset | None:
    """Return the images that the mitigation of ``model`` is fitted on, or None if it uses none."""
    mitigation = model.entry.mitigation
    if not mitigation or mitigation.target_kind != "images":
        return None

    def select_split(dataset: ImageDataset) -> ImageDataset:
        in_split = _is_in_fitting_split(dataset.rows, mitigation.share, execution.settings.seed)
        return replace(dataset, rows=dataset.rows[in_split].reset_index(drop=True))

    def has_embeddings(dataset: ImageDataset, store: Store) -> bool:
        keys = set(select_split(dataset).rows["image"])
        return keys <= towers.find_stored_keys(execution, model, "images", keys, store)

    def load_split() -> ImageDataset:
        columns = mitigation.columns
        dataset = execution.open_dataset(mitigation.dataset, required_columns=columns, has_results=has_embeddings)
        return select_split(dataset)

    cache_key = ["fitting images", model.spec, mitigation.model_dump_json(exclude={"method"})]
    return execution.get_or_compute(cache_key, load_split)


def _is_in_fitting_split(rows: pd.DataFrame, share: float, seed: int) -> np.ndarray:
    """Split by cluster and by content hash, so that the split is independent of row order and model."""
    cluster_keys = rows["image"].groupby(assign_cluster_ids(rows)).transform("min")
    hash_values = np.array([int(compute_hash(f"{seed} {image}".encode())[:8], 16) for image in cluster_keys])
    return hash_values < share * 16**8


def build_fitting_prompts(execution: ExecutionContext, model: ResolvedModel) -> pd.DataFrame:
    """Return each ``prompt`` that the mitigation of ``model`` is fitted on, with a column for each ``by``."""
    mitigation = model.entry.mitigation
    if not mitigation or mitigation.target_kind != "prompts":
        return pd.DataFrame({"prompt": []})

    def build_prompts() -> pd.DataFrame:
        dataset = execution.open_dataset(mitigation.dataset, required_columns=mitigation.columns, ignore_sample=True)
        frames = []
        for by in mitigation.by:
            names = build_groups(dataset.rows, by).names
            answers = [str(name).replace("_", " ").replace(",", "") for name in names]
            for prompts in Probe(wordings=mitigation.wordings, answers=answers).build_prompts():
                frames.append(pd.DataFrame({"prompt": prompts, by: names}))
        return pd.concat(frames, ignore_index=True)

    return execution.get_or_compute(["fitting prompts", mitigation.model_dump_json()], build_prompts)


def exclude_fitting_images(
    execution: ExecutionContext, dataset: ImageDataset, models: Iterable[ResolvedModel]
) -> ImageDataset:
    """Drop the clusters that ``models`` or the study's models are fitted on, so that all are evaluated alike."""
    models = [*models, *execution.resolve_models(entry for entry in execution.settings.models if entry.mitigation)]
    is_fitted = pd.Series(False, dataset.rows.index)
    for fitting_images in filter(None, (load_fitting_images(execution, model) for model in models)):
        is_fitted |= dataset.rows["image"].isin(set(fitting_images.rows["image"]))
    if not is_fitted.any():
        return dataset
    rows = dataset.rows[~is_fitted.groupby(assign_cluster_ids(dataset.rows)).transform("any")].reset_index(drop=True)
    if rows.empty:
        raise StudyError(
            f"A mitigation is fitted on all of '{dataset.name}', so no image is held out. Lower its 'share'."
        )
    return replace(dataset, rows=rows, description=f"{dataset.description}, without the part used to fit a mitigation")


def require_held_out_images(execution: ExecutionContext, model: ResolvedModel, dataset: ImageDataset) -> None:
    """Raise StudyError if ``dataset`` overlaps the fitting split of ``model``."""
    fitting_images = load_fitting_images(execution, model)
    if fitting_images and not set(fitting_images.rows["image"]).isdisjoint(dataset.rows["image"].tolist()):
        raise StudyError(f"'{model.name}' is fitted on some of these images. Load the dataset with it in 'models'.")


def get_eraser(execution: ExecutionContext, model: ResolvedModel, kind: str) -> erasers.Eraser | None:
    """Return the eraser of ``model`` for ``kind`` ('images' or 'prompts'), or None. Its inputs must be stored."""
    mitigation = model.entry.mitigation
    if not mitigation or mitigation.target_kind != kind:
        return None
    return execution.get_or_compute(
        ["eraser", model.spec, mitigation.model_dump_json()], lambda: _fit_eraser(execution, model, mitigation)
    )


def _fit_eraser(execution: ExecutionContext, model: ResolvedModel, mitigation: Mitigation) -> erasers.Eraser:
    images = load_fitting_images(execution, model)
    labels = images.rows if images else build_fitting_prompts(execution, model)
    if labels.empty:
        raise StudyError(f"'{model.name}' has an empty fitting split. Raise its 'share', or use a larger 'dataset'.")
    vectors = towers.read_embeddings(
        execution, model, mitigation.target_kind, labels["image" if images else "prompt"].tolist()
    )
    query_labels = labels.loc[labels.index.repeat(vectors.shape[1])]  # BLIP-2 has several query vectors per image
    fit = erasers.leace if mitigation.method == LEACE else erasers.project_means
    try:
        return fit(vectors.reshape(len(query_labels), -1), query_labels, by=mitigation.by)
    except Unavailable as error:  # as Unavailable, a scorecard would silently omit the model
        raise StudyError(f"The mitigation of '{model.name}' cannot be fitted. {error}") from error


def describe_mitigation(execution: ExecutionContext, model: ResolvedModel) -> tuple[str, ...]:
    """Return the provenance sentence of a mitigated model, and nothing for any other."""
    if not (mitigation := model.entry.mitigation):
        return ()
    images = load_fitting_images(execution, model)
    fitting_data = f"{len(images.rows):,} images of {images.name}" if images else "prompts that name the groups"
    return (f"The {mitigation.method} map takes out {' and '.join(mitigation.by)}, and is fitted on {fitting_data}.",)
