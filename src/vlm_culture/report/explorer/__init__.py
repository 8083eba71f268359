"""Writes the explorer: the studies' views as data, and a script that renders them without a web server."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_culture.audit import Audit
from vlm_culture.figures.palette import get_model_indices, get_model_palette, register_models
from vlm_culture.figures.tables import shorten_names
from vlm_culture.report.contents import copy_file
from vlm_culture.studies.study import Panel, Study, View

_ASSET_DIRECTORY = Path(__file__).parent


def write_explorer(audit: Audit, html_directory: Path) -> None:
    """Write ``explorer.html`` and the directory ``explorer``, if any active study has views."""
    steps = {study: study.views for study in audit.list_active_studies() if study.views}
    views = [(study, view) for study, step in steps.items() for view in audit.get_if_available(step) or []]
    if steps:
        register_models(entry.label for entry in audit.study.models)
        write_views(views, html_directory)


def write_views(views: list[tuple[Study, View]], html_directory: Path) -> None:
    """Write the explorer's files for ``views``."""
    shared_indices: dict[str, int] = {}

    def intern_value(value: Any) -> int:
        """Return the index of ``value`` in the ``shared`` array, which stores repeated values once."""
        return shared_indices.setdefault(_to_json(value), len(shared_indices))

    models = dict.fromkeys(model for _, view in views for model in view.findings)
    datasets = [view.menus.get("dataset", "") for _, view in views]
    serialized_views = []
    for study, view in views:
        answers = view.panels[0].rows["answer"].unique().tolist()
        serialized_views.append(
            {
                "menus": view.menus,
                "prompt": intern_value(_format_prompt(view.prompt)),
                "caption": intern_value(_format_caption(study, view)),
                "models": intern_value(list(view.findings)),
                "answers": intern_value(answers),
                "findings": list(view.findings.values()),
                "panels": [
                    {"metadata": intern_value({"table": panel.table, "title": panel.title, "note": panel.note})}
                    | _build_matrices(panel, list(view.findings), answers)
                    for panel in view.panels
                ],
            }
        )
    payload = {
        "modelIndices": get_model_indices(models),
        "modelColours": get_model_palette(models),
        "shortNames": {name: shorten_names(name) for name in [*models, *datasets]},
        "shared": [json.loads(text) for text in shared_indices],
        "views": serialized_views,
    }
    copy_file(_ASSET_DIRECTORY / "explorer.html", html_directory / "explorer.html")
    for name in ("explorer.js", "explorer.css"):
        copy_file(_ASSET_DIRECTORY / name, html_directory / "explorer" / name)
    script = f"const explorerData = {_to_json(payload)};\n"
    (html_directory / "explorer" / "data.js").write_text(script, encoding="utf-8")


def _format_prompt(prompt: str) -> str:
    """Replace a template's placeholders with the notation of a paper.

    >>> _format_prompt("A photo of {a} {answer}.")
    'A photo of a/an [answer].'
    """
    return re.sub(r"\{(\w+)\}", lambda match: "a/an" if match[1] == "a" else f"[{match[1]}]", prompt)


def _format_caption(study: Study, view: View) -> str:
    provenance = replace(view.provenance, is_replication=bool(study.paper))
    limitations = [dataset.limitations for dataset in provenance.datasets]
    sentences = [provenance.format_caption(), *provenance.methods, *limitations, study.caveat]
    return shorten_names(" ".join(dict.fromkeys(filter(None, sentences))))


def _build_matrices(panel: Panel, models: list[str], answers: list[str]) -> dict[str, list[list[Any]]]:
    """Return models x answers matrices of ``text`` and optionally ``significant`` (0 or 1), with None for no row."""
    keys = list(zip(panel.rows["model"], panel.rows["answer"], strict=True))
    columns = {"text": panel.rows["text"].tolist()}
    if "clear" in panel.rows:
        columns["significant"] = panel.rows["clear"].astype(int).tolist()
    matrices = {}
    for name, values in columns.items():
        values_by_key = dict(zip(keys, values, strict=True))
        matrices[name] = [[values_by_key.get((model, answer)) for answer in answers] for model in models]
    return matrices


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
