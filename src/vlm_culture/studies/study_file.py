"""Loads a study file: merges it over the defaults, applies the command-line options, and validates the result."""

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ValidationError, create_model

from vlm_culture.datasets.imagefolder import has_context_sets
from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.measuring.context import RunSettings
from vlm_culture.models.settings import Model, needs_architecture
from vlm_culture.resources import DATA_DIRECTORY
from vlm_culture.settings import expand_user, format_validation_error, parse_list, parse_yaml_value
from vlm_culture.studies.registry import import_studies, list_builtin_study_names
from vlm_culture.studies.yaml_file import read_settings

# The files under data/studies that each built-in name merges, in order.
_BUILTIN_STUDY_LAYERS = {"default": ["default"], "paper": ["paper"], "paper-lite": ["paper", "paper-lite"]}

PathLike = str | os.PathLike[str]
Names = str | Sequence[str]
ModelOption = PathLike | Model | Mapping[str, Any]  # a source, a Model, or a Model's fields


@cache
def create_settings_model(*study_names: str) -> type[RunSettings]:
    """Return the model of a study file: the shared settings, and a section for each of ``study_names`` or all."""
    sections: dict[str, Any] = {
        name: (study.settings, ...) for name, study in import_studies(*study_names).items() if study.settings
    }
    sections["study_names"] = (ClassVar[tuple[str, ...]], study_names)
    return create_model("StudySettings", __base__=RunSettings, **sections)


def load_study(
    study: PathLike = "default",
    *,
    only: str | None = None,
    models: ModelOption | Sequence[ModelOption] | None = None,
    architecture: str | None = None,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    sample: int | None = None,
    seed: int | None = None,
    traits: Names | None = None,
    countries: Names | None = None,
    wordings: Names | None = None,
    sampling: Mapping[str, Any] | str | None = None,
    responses: PathLike | None = None,
    probes: Mapping[str, Any] | str | None = None,
    measure: bool | None = None,
    store: PathLike | None = None,
    data_dir: PathLike | None = None,
    study_names: Names | None = None,
) -> Any:
    """Load and validate a study file. Every option that is not None overrides it.

    Parameters
    ----------
    study
        The path of a YAML file, or 'default', 'paper' or 'paper-lite'.
    only
        The name of the only study to run.
    models, architecture
        The models that replace the file's, and the architecture of any checkpoint files among them.
    images, labels
        An image directory and its label file. They go to the probes if ``only`` is 'probes', and otherwise to the
        study that their columns suit.
    sample, seed
        The approximate number of images from each dataset, and the seed of all sampling.
    traits, countries, wordings
        The retrieval settings of these names, each a list or comma-separated text. One text is a single wording.
    sampling, responses
        The values study's decoding parameters, and a file of responses that were generated elsewhere.
    probes
        Replaces the section 'probes'.
    measure
        If False, no model runs and only stored results are used.
    store, data_dir
        The directories of results and of local datasets. ``data_dir`` defaults to $VLM_CULTURE_DATA.
    study_names
        The built-in studies to import. The sections of all others are dropped without validation.

    Returns
    -------
    RunSettings
        The shared settings, with each study's section as an attribute of its name.
    """
    selected_names = tuple(dict.fromkeys(parse_list(study_names or ())))
    settings = _read_study_file(study, selected_names)
    if str(study) == "default" and not (only or models or images or labels or responses):
        settings["course"] = settings["slides"] = True
    if str(study) == "default" and probes is None and only != "probes" and "scorecard" in settings:
        settings["scorecard"]["probes"] = []  # the standard measures already cover its probes
    try:
        _apply_model_options(
            settings,
            [models] if isinstance(models, Model | Mapping | os.PathLike) else parse_list(models),
            architecture,
        )
        if sampling is not None:
            settings["values"] = _merge_settings(
                settings.get("values", {}), {"sampling": parse_yaml_value(sampling)}, []
            )
        if probes is not None:
            settings["probes"] = parse_yaml_value(probes)
    except ValueError as error:
        raise StudyError(f"In the options: {error}") from None
    if images or labels:
        _apply_image_options(settings, images, labels, only or ("probes" if settings["only"] == "probes" else None))
    if responses:
        settings.setdefault("values", {})["responses"] = _resolve_path(responses)
        settings["only"] = None if images or labels else settings["only"]
        if not (models or images or labels):
            settings["only"] = "values"
    for name, value in _drop_unset(traits=traits, countries=countries, wordings=wordings).items():
        settings.setdefault("retrieval", {})[name] = value
    data_dir = data_dir or settings["data_dir"] or os.environ.get("VLM_CULTURE_DATA") or None
    settings |= {name: _resolve_path(path) for name, path in _drop_unset(store=store, data_dir=data_dir).items()}
    return _validate_settings(
        settings | _drop_unset(only=only, sample=sample, seed=seed, measure=measure), study, selected_names
    )


def _read_study_file(study: PathLike, study_names: tuple[str, ...]) -> dict[str, Any]:
    """Return the settings of ``study`` merged over the defaults, with every path made absolute."""
    is_builtin = str(study) in _BUILTIN_STUDY_LAYERS
    paths = (
        [DATA_DIRECTORY / "studies" / f"{name}.yml" for name in _BUILTIN_STUDY_LAYERS[str(study)]]
        if is_builtin
        else [Path(study)]
    )
    if not paths[-1].is_file():
        raise StudyError(f"There is no study file '{study}'. Give a YAML file, 'default', 'paper' or 'paper-lite'.")
    sections = {
        name: deepcopy(dict(definition.defaults))
        for name, definition in import_studies(*study_names).items()
        if definition.settings
    }
    default_settings = read_settings(DATA_DIRECTORY / "studies" / "default.yml")
    default_settings.pop("probes", None)  # their images may not be stored for another file's models
    settings = reduce(
        partial(_merge_settings, section_names=list(sections)), [default_settings, *map(read_settings, paths)], sections
    )
    for name in set(list_builtin_study_names()) - set(import_studies(*study_names)):
        settings.pop(name, None)
    base_directory = Path.cwd() if is_builtin else paths[-1].resolve().parent
    settings = _resolve_paths(_validate_settings(settings, study, study_names).model_dump(), base_directory)
    if not is_builtin:
        settings["folder"] = settings["folder"] or base_directory
    return settings


def _apply_model_options(
    settings: dict[str, Any], models: Sequence[ModelOption] | None, architecture: str | None
) -> None:
    """Replace the models in ``settings``. One that the file lists keeps its settings, and a Model is used as is."""
    working_directory, checkpoint_entries = Path.cwd(), []
    if models:
        entries_by_alias = {
            name: entry | {"baseline": None} for entry in settings["models"] for name in _list_model_aliases(entry)
        }
        entries: dict[int | str, Any] = {}  # keyed to remove duplicates
        for model in models:
            if isinstance(model, Model):
                entries[id(model)] = model
            elif isinstance(model, Mapping):
                entries[id(model)] = _validate_model({"folder": working_directory, **model}).model_dump()
            else:
                source = str(model).strip()
                entries[source] = entries_by_alias.get(source, {"source": source, "folder": working_directory})
        settings["models"] = list(entries.values())
        dict_entries = [entry for entry in settings["models"] if isinstance(entry, dict)]
        checkpoint_entries = [entry for entry in dict_entries if needs_architecture(entry["source"], entry["folder"])]
    if architecture and not checkpoint_entries:
        raise StudyError("--architecture describes the checkpoint files given with --model, and there is none.")
    for entry in checkpoint_entries:
        entry["architecture"] = architecture or entry.get("architecture")


def _validate_model(entry: dict[str, Any]) -> Model:
    try:
        return Model.model_validate(entry)
    except ValidationError as error:
        raise StudyError(f"In the option 'models': {format_validation_error(error)}") from None


def _apply_image_options(
    settings: dict[str, Any], images: PathLike | None, labels: PathLike | None, only: str | None
) -> None:
    """Set the dataset of the probes if ``only`` is 'probes', and otherwise of the study that ``labels`` suit."""
    labels_path = expand_user(Path(labels)) if labels else None
    images = images or Path(str(labels)).parent
    dataset = {"images": str(images), "labels": str(labels) if labels else None, "folder": Path.cwd()}
    if only == "probes":
        settings["probes"] = {
            name: _replace_images(probe, dataset) for name, probe in settings.get("probes", {}).items()
        }
        return
    target_study = "values" if has_context_sets(expand_user(Path(images)), labels_path) else "retrieval"
    if only not in (None, target_study):
        raise StudyError(
            f"These labels suit the {target_study} study. The values study needs 'set' and 'context' columns."
        )
    settings.setdefault(target_study, {}).update(
        {"dataset": dataset} if target_study == "values" else {"datasets": [dataset]}
    )
    settings["only"] = target_study


def _replace_images(probe: dict[str, Any], dataset: dict[str, Any]) -> dict[str, Any]:
    """Return the ``probe`` on another ``dataset``, with the row filter that it had."""
    previous_dataset = probe.get("dataset")
    query = previous_dataset.get("where") if isinstance(previous_dataset, dict) else None
    return probe | {"dataset": dataset | {"where": query}}


def _drop_unset(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _list_model_aliases(entry: dict[str, Any]) -> list[str]:
    return [entry["name"]] if entry["adapter"] or entry.get("mitigation") else [entry["source"], entry["name"]]


def _resolve_path(path: PathLike, base_directory: Path = Path()) -> Path:
    return (base_directory / expand_user(Path(path))).resolve()


def _merge_settings(base: dict[str, Any], overrides: dict[str, Any], section_names: Sequence[str]) -> dict[str, Any]:
    """Merge ``section_names`` and 'sampling' key by key. Any other key of ``overrides`` replaces that of ``base``."""
    merged = dict(base)
    for name, value in overrides.items():
        if name in (*section_names, "sampling") and name in base and isinstance(value, dict | None):
            merged[name] = _merge_settings(base[name], value or {}, section_names)
        else:
            merged[name] = value
    return merged


def _resolve_paths(value: Any, base_directory: Path) -> Any:
    """Resolve every Path in the nested ``value`` against ``base_directory``."""
    if isinstance(value, dict):
        return {name: _resolve_paths(entry, base_directory) for name, entry in value.items()}
    if isinstance(value, list):
        return [_resolve_paths(entry, base_directory) for entry in value]
    return _resolve_path(value, base_directory) if isinstance(value, Path) else value


def _validate_settings(settings: dict[str, Any], study: PathLike, study_names: tuple[str, ...]) -> RunSettings:
    try:
        validated = create_settings_model(*study_names).model_validate(settings)
    except ValidationError as error:
        raise StudyError(f"In the study '{study}': {format_validation_error(error)}") from None
    if validated.only is not None and validated.only not in import_studies(*study_names):
        suggestion = suggest_name(validated.only, import_studies(*study_names))
        raise StudyError(f"In the study '{study}': only: unknown value '{validated.only}'. {suggestion}")
    return validated
