"""Describe models and datasets for a result's provenance."""

from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.models import hub
from vlm_culture.models.resolution import IN_MEMORY_LOADER, ResolvedModel
from vlm_culture.resources import load_published
from vlm_culture.result import DatasetProvenance, ModelProvenance
from vlm_culture.store import Shard


def build_model_note(model: ResolvedModel, shards: list[Shard]) -> ModelProvenance:
    """Return the provenance of ``model``. The ``shards`` with its results give the dates, devices and libraries."""
    entry, details = model.entry, []
    if not entry.is_server:
        preprocessing = f"its own, with {entry.preprocessing}" if entry.preprocessing else "its own"
        details += [*model.versions.items(), ("precision", entry.precision), ("preprocessing", preprocessing)]
    for metadata in (shard.metadata for shard in shards):
        libraries = ", ".join(f"{name} {version}" for name, version in metadata["versions"].items())
        details.append(("measured", f"{metadata['date']} on {metadata.get('device')}, {libraries}"))
    return ModelProvenance(model.name, _describe_revision(model), get_paper_name(model), tuple(dict.fromkeys(details)))


def get_paper_name(model: ResolvedModel) -> str:
    """Return the name that a paper gives ``model``, or "" for a substitute model."""
    return load_published("models").get(model.identity, "")


def describe_image_tiling(model: ResolvedModel) -> list[str]:
    """Return a methods sentence if image splitting is disabled for ``model``."""
    if model.entry.preprocessing.get("do_image_splitting") is False:
        return [f"{model.name} sees each image as one tile."]
    return []


def describe_version(model: ResolvedModel) -> str:
    """Return the full commit or content hash of the model's source and adapter, or else its served revision."""
    if not model.is_loaded_from_files:
        return _describe_revision(model)
    descriptions = []
    for component, prefix in (("source", ""), ("adapter", "adapter ")):
        if version := model.versions.get(component):
            identifier = f"commit {hub.split_pin(version)[1]}" if hub.is_pin(version) else f"content hash {version}"
            descriptions.append(prefix + identifier)
    return ", ".join(descriptions)


def _describe_revision(model: ResolvedModel) -> str:
    if model.entry.is_server:
        return f"served, {model.entry.revision or 'revision unknown'}"
    if model.loader == IN_MEMORY_LOADER:
        return "given in Python"
    source = model.versions["source"]
    return f"revision {source.split('@')[-1][:8]}" if "@" in source else f"content hash {source[:8]}"


def build_data_note(dataset: ImageDataset) -> DatasetProvenance:
    """Return the provenance of ``dataset``."""
    description = f"{dataset.description}, {len(dataset.rows):,} images"
    limitations = " ".join([dataset.limitations, *dataset.warnings]).strip()
    return DatasetProvenance(
        dataset.name, description, dataset.origin, dataset.is_substitute or dataset.is_modified, limitations
    )
