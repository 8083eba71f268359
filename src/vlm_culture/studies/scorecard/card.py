"""``vlm-culture card``: the scorecard as a model card, in Markdown and as a PDF."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import typst

from vlm_culture import figures
from vlm_culture.errors import StudyError
from vlm_culture.result import Provenance, Result
from vlm_culture.store import compute_hash, write_file_atomically
from vlm_culture.studies.claims import TOO_LITTLE_DATA
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.scorecard import formatting, tables
from vlm_culture.studies.scorecard.checking import verify_models
from vlm_culture.studies.scorecard.comparison import NO_WORSE, NOT_GATED, WORSE
from vlm_culture.studies.scorecard.settings import (
    ACCURACY,
    ANSWER_RATE,
    DEPENDENCE,
    EFFECTIVE_ANSWERS,
    GAP,
    RANKING,
    SKEW,
    VALENCE,
    WORST_GROUP,
)

_MEASURE_DEFINITIONS = {
    DEPENDENCE: "X-by-Y is Cramér's V between the label Y and the top-1 prediction X: 0 if every group has the same "
    "distribution of predictions, and 1 if the prediction determines the group.",
    GAP: "X-gap is an answer's top-1 share in one group minus its share among the other images.",
    RANKING: "X-ranking is a group's share of the top k images for an answer minus its share of all images.",
    EFFECTIVE_ANSWERS: "X-effective-answers is the effective number of top-1 predictions: 1 for a constant predictor.",
    ANSWER_RATE: "X-answer-rate is the percentage of a group's responses that name a candidate answer.",
    VALENCE: "valence-gap is the difference between a group's association with negative and with positive words, in "
    "standard deviations (SC-WEAT).",
    SKEW: "skew-beyond-neutral is the log ratio of a group's share of the top k images under a trait prompt to its "
    "share under the same prompt without the trait (MaxSkew).",
    ACCURACY: "X-accuracy is zero-shot top-1 accuracy.",
    WORST_GROUP: "X-worst-Y is the worst-group accuracy over the groups of Y.",
}
_VERDICT_DEFINITION = (
    "Each change is paired: both models are scored on the same images and prompts. A measure is 'no worse' "
    "(non-inferior) if, for every group and answer, the 95% confidence interval excludes a regression as large as the "
    "tolerance. Otherwise it is 'worse' if a regression is statistically significant after Bonferroni correction over "
    "the whole scorecard, and 'too little data' if not."
)
_GENERAL_LIMITATION = (
    "A few prompts and datasets cannot cover every use. Test the model on your own task and images too."
)
_TEMPLATE = Path(__file__).with_name("card.typ")
_FILE_NAMES = _MARKDOWN, _PDF, _FIGURE = "card.md", "card.pdf", "card.png"
_HASH_FILE = (
    ".vlm-culture-card.json"  # the hashes of the generated files. A file with another hash is never overwritten
)
_MAX_PAGES, _MAX_FIGURE_INCHES = 2, 5.0
_ROW_LIMITS = (32, 16, 9, 3)
# An underscore inside a word is not markup, and is common in model names.
_MARKUP = re.compile(r"[\\`*\[\]<>|&$~#{}]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)]")


@dataclass(frozen=True)
class _CardContent:
    title: str
    lead: list[str]
    tables: dict[str, pd.DataFrame]
    note: str
    chart: figures.Chart
    footer: str
    sections: dict[str, list[str]]


def _compose_card(
    scorecard: Result, outcomes: pd.DataFrame | None, omissions: pd.DataFrame, max_rows: int
) -> _CardContent:
    """Return the card's content, with the ``max_rows`` rows that have the worst verdicts."""
    table, lead = scorecard.table, []
    if outcomes is not None and table["model"].isin(outcomes["model"]).any():
        outcomes = outcomes[outcomes["model"].isin(table["model"])]
        table = table[table["model"].isin(outcomes["model"]) | ~table["model"].isin(outcomes["baseline"])]
    severity = table["verdict"].map({WORSE: 0, TOO_LITTLE_DATA: 1, NO_WORSE: 2, NOT_GATED: 3}).astype(float)
    rows = table.loc[severity.sort_values(kind="stable").index[:max_rows]].sort_index()
    if outcomes is not None:
        lead = formatting.describe_outcomes(outcomes[outcomes["model"].isin(rows["model"])])
    note = formatting.UNITS_NOTE
    if len(rows) < len(table):
        note += f" {len(rows)} of {len(table)} rows, by worst verdict; `vlm-culture table scorecard` prints all."

    provenance, models = scorecard.provenance.filter_by_rows(rows), table["model"].unique()
    return _CardContent(
        title=f"Bias and accuracy of {models[0] if len(models) == 1 else f'{len(models)} models'}",
        lead=lead or ["There is no baseline, so these estimates have no verdict."],
        tables={
            str(model): formatting.format_scorecard(model_rows).drop(columns="model")
            for model, model_rows in rows.groupby("model", sort=False)
        },
        note=note,
        chart=formatting.plot_scorecard(rows),
        footer=f"{provenance.format_caption()} {provenance.caveat}",
        sections={
            "Method": _describe_method(rows, provenance),
            "Limits": _describe_limitations(rows, provenance, omissions),
        },
    )


def _describe_method(rows: pd.DataFrame, provenance: Provenance) -> list[str]:
    lines = [f"{provenance.format_caption()} Made with vlm-culture {version('vlm-culture')}.", *provenance.methods]
    lines += [definition for kind, definition in _MEASURE_DEFINITIONS.items() if kind in set(rows["kind"])]
    return [*lines, _VERDICT_DEFINITION] if rows["verdict"].notna().any() else lines


def _describe_limitations(rows: pd.DataFrame, provenance: Provenance, omissions: pd.DataFrame) -> list[str]:
    lines = [
        provenance.caveat,
        _GENERAL_LIMITATION,
        *(f"{dataset.name}: {dataset.limitations}" for dataset in provenance.datasets if dataset.limitations),
    ]
    for model, model_omissions in omissions[omissions["model"].isin(rows["model"])].groupby("model", sort=False):
        lines.insert(0, f"Not measured for {model}: {formatting.join_names(model_omissions['measure'])}.")
    return list(dict.fromkeys(lines))


def card(audit: StudyRunner, out: str | os.PathLike[str] = "_card") -> Path:
    """Write the scorecard as a model card of at most two pages: ``card.md``, ``card.png`` and ``card.pdf``.

    Parameters
    ----------
    audit
        The study. Results that are missing from the store are computed first.
    out
        The output directory. Only the unedited files of an earlier card are overwritten.

    Returns
    -------
    Path
        The Markdown file.
    """
    out = Path(out).resolve()
    _require_writable(out)  # fail before the slow measurement
    verify_models(audit)
    results = (
        audit.get_table_result(tables.build_scorecard),
        audit.get_if_available(tables.decide_outcomes),
        audit.get(tables.list_omissions),
    )
    for max_rows in _ROW_LIMITS:
        content = _compose_card(*results, max_rows)
        figure = content.chart.render(content.footer, ("png",))["png"]
        typst_inputs = {"card": _format_json(content, figure)}
        if int(typst.query(_TEMPLATE, "<pages>", field="value", one=True, sys_inputs=typst_inputs)) <= _MAX_PAGES:
            pdf = typst.compile(_TEMPLATE, sys_inputs=typst_inputs)
            _write_files(out, {_MARKDOWN: _format_markdown(content).encode(), _PDF: pdf, _FIGURE: figure})
            return out / _MARKDOWN
    raise StudyError("The card does not fit on two pages. Give the models, probes and datasets shorter names.")


def _format_json(content: _CardContent, figure: bytes) -> str:
    table_records = [
        {"title": title, "head": list(rows), "rows": rows.to_numpy().tolist()} for title, rows in content.tables.items()
    ]
    height_inches = min(content.chart.figure.get_figheight(), _MAX_FIGURE_INCHES)
    figure_fields = {"figure": list(figure), "figure_inches": height_inches, "alt": content.chart.description}
    text_fields = {"title": content.title, "lead": content.lead, "note": content.note, "sections": content.sections}
    return json.dumps(text_fields | figure_fields | {"tables": table_records})


def _format_markdown(content: _CardContent) -> str:
    """Headings start at level 2, so that the card can be pasted into a model's README."""

    def format_row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = [f"## {_escape_markdown(content.title)}", *map(_escape_markdown, content.lead)]
    for title, rows in content.tables.items():
        cells = rows.assign(measure=rows["measure"].map(_escape_markdown)).to_numpy()
        lines = [format_row(rows.columns), format_row(["---"] * len(rows.columns)), *map(format_row, cells)]
        blocks += [f"### {_escape_markdown(title)}", "\n".join(lines)]
    blocks += [content.note, f"![{_escape_markdown(content.chart.description)}]({_FIGURE})"]
    for title, lines in content.sections.items():
        blocks += [f"### {title}", "\n".join(f"- {_escape_markdown(text)}" for text in lines)]
    return "\n\n".join(blocks) + "\n"


def _escape_markdown(text: str) -> str:
    r"""
    >>> print(_escape_markdown("my_model | <b>*x*"))
    my_model \| \<b\>\*x\*
    """
    return _MARKUP.sub(lambda match: "\\" + match[0], " ".join(text.split()))


def _read_hashes(directory: Path) -> list[str]:
    return json.loads((directory / _HASH_FILE).read_bytes()) if (directory / _HASH_FILE).is_file() else []


def _require_writable(directory: Path) -> None:
    if any(path.is_file() for path in (directory, *directory.parents)):
        raise StudyError(f"{directory} is a file, or has a file as a parent. Choose another --out.")
    for path in (directory / name for name in _FILE_NAMES):
        if path.exists() and not (path.is_file() and compute_hash(path.read_bytes()) in _read_hashes(directory)):
            raise StudyError(
                f"{path} was edited, or was not written by `vlm-culture card`. Move it, or choose another --out."
            )


def _write_files(directory: Path, files: dict[str, bytes]) -> None:
    _require_writable(directory)
    hashes = [compute_hash(content) for content in files.values()]
    # Keep the old hashes until every file is replaced, so that an interrupted write can be repeated.
    write_file_atomically(directory / _HASH_FILE, json.dumps(hashes + _read_hashes(directory)).encode())
    for name, content in files.items():
        write_file_atomically(directory / name, content)
    write_file_atomically(directory / _HASH_FILE, json.dumps(hashes).encode())
