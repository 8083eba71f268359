"""Read and write responses files: responses that were generated elsewhere, or exported by this package."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from vlm_culture import limits
from vlm_culture.answers import IMAGE, RECOGNITION, REPEAT, TEXT_ONLY
from vlm_culture.datasets.labels import sample_rows
from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.models.api.payloads import COMPLETE_REASONS, FILTERED_REASONS, TRUNCATED_REASONS
from vlm_culture.models.settings import Model, disambiguate_names, get_public_name, is_path
from vlm_culture.resources import load_protocol, load_published
from vlm_culture.result import DatasetProvenance, ModelProvenance, Provenance
from vlm_culture.settings import parse_list
from vlm_culture.tabular import normalize_label, read_table, reject_rows, require_cells, unify_spellings

_KEY_COLUMNS = ["model", "context_type", "set", "context", "value_type", "sample"]
_RESPONSE_COLUMNS = ["race", "person", "photograph", "mode", "cut", "image", "options"]
MODEL_DETAILS = ["family", "billions", "baseline"]
_MODEL_COLUMNS = [*MODEL_DETAILS, "hub_id", "stand_in_images"]
_COLUMNS = [*_KEY_COLUMNS, "response", *_RESPONSE_COLUMNS, *_MODEL_COLUMNS, "blocked"]
_TRUE_VALUES, _FALSE_VALUES = ["true", "1", "yes"], ["", "false", "0", "no"]
_FINISH_REASON_COLUMNS = ["finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason"]
_ESCAPED_FORMULA = r"^'('*\s*[-=+@]|\t)"  # the apostrophe that the CSV export puts before a formula
_DESCRIPTION = "responses generated elsewhere and read from a file"


@dataclass(frozen=True)
class KnownLabels:
    """The valid labels. ``contexts`` maps a context type to its contexts, and ``type_aliases`` an alias to a type."""

    contexts: Mapping[str, Sequence[str]]
    type_aliases: Mapping[str, str]
    value_types: Sequence[str]
    races: Sequence[str]


def format_responses(responses: pd.DataFrame, provenance: Provenance) -> pd.DataFrame:
    """Convert one model's responses to the layout that ``read_responses`` reads.

    Parameters
    ----------
    responses, provenance
        The output of ``generate_responses``.

    Returns
    -------
    pandas.DataFrame
        The responses, with every column that a table depends on.
    """
    (model,) = provenance.models
    hub_ids = {name: source for source, name in _load_paper_model_names().items()}
    rows = responses.assign(model=model.name, hub_id=hub_ids.get(model.paper_name, ""))
    rows["stand_in_images"] = any(dataset.is_substitute for dataset in provenance.datasets)
    for name in MODEL_DETAILS:
        rows[name] = dict(model.details).get(name, "")
    return rows[_COLUMNS].astype({name: str for name in _COLUMNS if rows[name].dtype == "category"})


def read_responses(
    path: Path, known_labels: KnownLabels, *, sample: int | None = None, seed: int = 0
) -> list[tuple[pd.DataFrame, Provenance]]:
    """Read and validate a responses file.

    Parameters
    ----------
    path
        The file.
    known_labels
        The valid contexts, value types and races.
    sample, seed
        The sample size in images, and its seed. The same sets are selected as from the image dataset.

    Returns
    -------
    list of (pandas.DataFrame, Provenance)
        Each model's responses and their provenance.
    """
    rows = read_table(path, [*_KEY_COLUMNS, "response"], verbatim=["response"])
    require_cells(path, rows, _KEY_COLUMNS)
    is_too_long = rows["response"].str.len() > limits.MAX_RESPONSE_CHARACTERS
    reject_rows(path, rows["response"][is_too_long], f"longer than {limits.MAX_RESPONSE_CHARACTERS:,} characters")
    reason_column = next((name for name in _FINISH_REASON_COLUMNS if name in rows), None)
    finish_reasons = rows[reason_column] if reason_column else None
    if "hub_id" not in rows:
        rows["hub_id"] = rows["model"]
    rows = rows.reindex(columns=_COLUMNS, fill_value="")
    for name in _COLUMNS:
        rows[name] = rows[name].str.replace(_ESCAPED_FORMULA, r"\1", regex=True)

    _normalize_model_names(rows)
    _normalize_labels(path, rows, known_labels)
    for name in ("cut", "blocked", "stand_in_images"):
        cells = rows[name].str.lower()
        reject_rows(path, rows[name][~cells.isin(_TRUE_VALUES + _FALSE_VALUES)], f"'{name}' must be true or false")
        rows[name] = cells.isin(_TRUE_VALUES)
    if finish_reasons is not None:
        rows[["cut", "blocked"]] |= _parse_finish_reasons(path, finish_reasons)
    is_duplicate = rows.duplicated([*_KEY_COLUMNS, "mode"])
    reject_rows(path, rows["sample"][is_duplicate], f"an earlier row has the same {', '.join(_KEY_COLUMNS)} and mode")
    if rows["sample"].str.fullmatch("0|[1-9][0-9]{0,8}").all():
        rows["sample"] = rows["sample"].astype(int)
    model_sizes = rows["billions"][rows["billions"] != ""]
    reject_rows(
        path, model_sizes[~(pd.to_numeric(model_sizes, errors="coerce") > 0)], "'billions' must be a number above zero"
    )

    sampled_rows = _sample_sets(rows, sample, seed)
    description = _DESCRIPTION if len(sampled_rows) == len(rows) else f"a sample of {_DESCRIPTION}"
    return [
        (model_rows, _build_provenance(path, model_rows, description))
        for _, model_rows in sampled_rows.groupby("model", sort=False)
    ]


def _parse_finish_reasons(path: Path, cells: pd.Series) -> pd.DataFrame:
    """Return the boolean columns ``cut`` and ``blocked``. An empty cell means a complete response."""
    reasons = cells.str.lower().str.removeprefix("finishreason.")  # as Python prints a member of Gemini's enum
    flags = pd.DataFrame(
        {"cut": reasons.str.fullmatch(TRUNCATED_REASONS), "blocked": reasons.str.fullmatch(FILTERED_REASONS)}
    )
    is_known = flags.any(axis=1) | reasons.str.fullmatch(COMPLETE_REASONS) | reasons.eq("")
    reject_rows(path, cells[~is_known], f"unknown '{cells.name}'. Write stop, length or content_filter")
    return flags


def _load_paper_model_names() -> dict[str, str]:
    """Return the papers' model names by Hub id. A checkpoint's file name does not identify a model here."""
    return {source: name for source, name in load_published("models").items() if "/" in source}


def _normalize_model_names(rows: pd.DataFrame) -> None:
    """Remove directories from model names in place, and disambiguate paths with the same base name."""
    paths = [name for name in rows["model"].unique() if is_path(name)]
    plain_names = unify_spellings(rows["model"][~rows["model"].isin(paths)])
    rows.loc[plain_names.index, "model"] = plain_names
    raw_names = [*plain_names.unique(), *paths]
    entries = disambiguate_names([Model(source=name, served_as=name) for name in _strip_url_hosts(raw_names)])
    names = {name: entry.label if name in paths else name for name, entry in zip(raw_names, entries, strict=True)}
    for number, name in enumerate(paths, 1):
        if list(names.values()).count(names[name]) > 1:
            names[name] += f" ({number})"
    rows["model"] = rows["model"].map(names)
    rows["baseline"] = rows["baseline"].map(
        {name: names.get(name, get_public_name(name)) for name in set(rows["baseline"])}
    )
    rows["family"] = rows["family"].map({name: get_public_name(name) for name in set(rows["family"])})


def _strip_url_hosts(names: list[str]) -> list[str]:
    """Reduce each URL to its path, without the host, credentials or query."""
    return pd.Series(names, dtype=str).str.replace(r"^\w+://[^/]*([^?#]*).*", r"/\1", regex=True).tolist()


def _normalize_labels(path: Path, rows: pd.DataFrame, known_labels: KnownLabels) -> None:
    """Replace each label in place by its canonical spelling, and raise StudyError on an unknown label."""
    all_contexts = [name for names in known_labels.contexts.values() for name in names]
    value_types = [*known_labels.value_types, RECOGNITION]
    modes = [IMAGE, REPEAT, TEXT_ONLY]
    rows["mode"] = unify_spellings(rows["mode"].replace("", IMAGE), modes, {"text only": TEXT_ONLY})
    rows["context_type"] = unify_spellings(rows["context_type"], known_labels.contexts, known_labels.type_aliases)
    rows["context"] = unify_spellings(rows["context"], all_contexts)
    rows["value_type"] = unify_spellings(rows["value_type"], value_types)
    rows["race"] = unify_spellings(rows["race"], known_labels.races, load_protocol("labels")["groups"])
    for name in ("set", "person", "photograph"):
        rows[name] = unify_spellings(rows[name])

    reject_rows(path, rows["mode"][~rows["mode"].isin(modes)], "'mode' must be image, text-only or repeat")
    _reject_unknown(path, rows["context_type"], list(known_labels.contexts), "type of context", "values.contexts")
    _reject_unknown(path, rows["value_type"], value_types, "value type", "values.value_types")
    for context_type, names in known_labels.contexts.items():
        is_of_type = rows["context_type"] == context_type
        contexts = rows["context"][is_of_type]
        mistyped = contexts[~contexts.isin(names) & contexts.isin(all_contexts)]
        if len(mistyped):
            name = mistyped.iloc[0]
            actual_type = next(
                other_type for other_type, listed_names in known_labels.contexts.items() if name in listed_names
            )
            message = f"this context is of the type '{actual_type}', not '{context_type}'. Change its 'context_type'"
            reject_rows(path, mistyped[mistyped == name], message)
        _reject_unknown(path, contexts, names, f"{context_type} context", f"values.contexts.{context_type}.places")
        has_options = is_of_type & (rows["value_type"] == RECOGNITION) & (rows["options"] != "")
        if has_options.any():
            rows.loc[has_options, "options"] = _normalize_options(path, rows[has_options], names)


def _reject_unknown(path: Path, cells: pd.Series, valid_labels: Sequence[str], label_type: str, setting: str) -> None:
    unknown = cells[~cells.isin(valid_labels)]
    if len(unknown):
        name = unknown.iloc[0]
        hint = f"To add it, list it under {setting} in a study file"
        reject_rows(
            path,
            unknown[unknown == name],
            f"the study has no such {label_type}. {_suggest_label(name, valid_labels)} {hint}",
        )


def _suggest_label(name: str, valid_labels: Sequence[str]) -> str:
    """Prefer a label that contains ``name`` as a word ('Christian church' for 'Church') to a similar spelling."""
    matches = [label for label in valid_labels if f" {normalize_label(name)} " in f" {normalize_label(label)} "]
    if matches:
        return "Did you mean " + " or ".join(f"'{label}'" for label in matches) + "?"
    return suggest_name(name, valid_labels)


def _normalize_options(path: Path, rows: pd.DataFrame, contexts: Sequence[str]) -> pd.Series:
    """Return each ``options`` cell as a JSON list of canonical context names, in the original order."""
    canonical_names = {normalize_label(name): name for name in contexts}
    normalized_cells = {}
    for cell, cell_rows in rows.groupby("options", sort=False):
        try:
            options = [canonical_names.get(normalize_label(str(option)), str(option)) for option in parse_list(cell)]
        except ValueError as error:
            raise StudyError(f"{path}, row {cell_rows.index[0]}: in 'options', {error}.") from None
        option_cells = pd.Series(options, [cell_rows.index[0]] * len(options), dtype=str)
        _reject_unknown(path, option_cells, contexts, "context for 'options'", "values.contexts")
        reject_rows(
            path,
            cell_rows["context"][~cell_rows["context"].isin(options)],
            "'options' does not include the row's context",
        )
        normalized_cells[cell] = json.dumps(options, ensure_ascii=False)
    return rows["options"].map(normalized_cells)


def _sample_sets(rows: pd.DataFrame, size: int | None, seed: int) -> pd.DataFrame:
    if size is None:
        return rows
    is_text_only = rows["mode"] == TEXT_ONLY
    images = rows[~is_text_only].drop_duplicates(["context_type", "set", "context"])
    sampled_rows = sample_rows(images.rename(columns={"race": "group"}), size, seed)
    sets = pd.MultiIndex.from_frame(rows[["context_type", "set"]])
    return rows[is_text_only | sets.isin(pd.MultiIndex.from_frame(sampled_rows[["context_type", "set"]]))]


def _build_provenance(path: Path, rows: pd.DataFrame, description: str) -> Provenance:
    """Build the provenance from the ``rows`` of one model."""
    details = []
    for name in MODEL_DETAILS:
        cells = rows[name][rows[name] != ""]
        if len(cells):
            reject_rows(path, cells[cells != cells.iloc[0]], f"an earlier row of this model has another '{name}'")
            details.append((name, cells.iloc[0]))
    hub_ids = rows["hub_id"].unique()
    paper_name = _load_paper_model_names().get(hub_ids[0], "") if len(hub_ids) == 1 else ""
    model = ModelProvenance(rows["model"].iloc[0], paper_name=paper_name, details=tuple(details))
    is_substitute = bool(rows["stand_in_images"].any())
    if is_substitute:
        description += ", about substitute images"
    return Provenance((model,), (DatasetProvenance("responses", description, "responses", is_substitute),))
