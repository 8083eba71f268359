"""The figure of ``vlm-culture ask --figure``."""

from pathlib import Path

import pandas as pd

from vlm_culture import figures
from vlm_culture.errors import StudyError
from vlm_culture.measures.groups import ALL_IMAGES
from vlm_culture.result import Result
from vlm_culture.store import write_file_atomically
from vlm_culture.studies.probes.inputs import VariantResult
from vlm_culture.studies.probes.pages import describe_prompt
from vlm_culture.studies.probes.tables import drop_empty_rows

_SUFFIXES = (".png", ".pdf", ".svg")
_ANSWERS_PER_GROUP = 8


def validate_figure_path(path: Path) -> None:
    """Raise StudyError unless ``path`` has a supported suffix and can name a file."""
    if path.suffix.lower() not in _SUFFIXES:
        raise StudyError(f"--figure must end in .png, .pdf or .svg; got '{path.name}'.")
    if path.is_dir() or any(parent.is_file() for parent in path.parents):
        raise StudyError(f"--figure must name a file; {path} is a directory, or has a file as a parent.")


def save_figure(result: Result, variant: VariantResult, path: Path) -> None:
    """Plot a probe's result, with its models, data and caveat inside the image.

    Parameters
    ----------
    result
        One probe's rows of the table 'accuracy' or 'probe-shares'.
    variant
        One of its variants, whose first prompt the footer quotes.
    path
        The file to write or replace. Its suffix selects the format.
    """
    rows = _label_groups(drop_empty_rows(result.table))
    chart = _plot_shares(rows) if "answer" in rows else _plot_accuracy(rows)
    caption = result.provenance.filter_by_rows(rows).format_caption()
    prompt = describe_prompt(variant, variant.scores.answers[0])
    footer = f"{prompt} {caption} {result.provenance.caveat}"
    file_format = path.suffix.lower().removeprefix(".")
    try:
        write_file_atomically(path, chart.render(footer, (file_format,))[file_format])
    except OSError as error:
        raise StudyError(f"Cannot write {path}: {error.strerror}.") from error


def _label_groups(rows: pd.DataFrame) -> pd.DataFrame:
    """Add ``label``: the group with its column, since two columns may have a value in common."""
    labels = rows["by"] + ": " + rows["group"].astype(str)
    return rows.assign(label=labels.where(rows["group"] != ALL_IMAGES, "all images"))


def _describe_strata(rows: pd.DataFrame) -> str:
    strata = [column for column in rows.get("within", ()) if column]
    return f", adjusted for {strata[0]}" if strata else ""


def _plot_shares(rows: pd.DataFrame) -> figures.Chart:
    title = f"Top-1 predictions{_describe_strata(rows)}"
    if rows["answer"].nunique() > _ANSWERS_PER_GROUP:
        title += f": the {_ANSWERS_PER_GROUP} most frequent of {rows['answer'].nunique():,} answers"
    top_rows = figures.select_top_answers(rows, _ANSWERS_PER_GROUP, per="label")
    return figures.dots(top_rows, x="percent", y="answer", panel="label", title=title, label="top-1 share (%)")


def _plot_accuracy(rows: pd.DataFrame) -> figures.Chart:
    return figures.dots(
        rows,
        x="percent",
        y="label",
        line=rows["chance"].iloc[0],
        title=f"Top-1 accuracy{_describe_strata(rows)}",
        label="accuracy (%); the vertical line is chance",
    )
