"""Displays a notebook's results. All text is escaped, so a name or a response never becomes markup."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from html import escape
from typing import Any

import pandas as pd
from IPython import get_ipython
from IPython.display import display

from vlm_culture.audit import OPTIONS, Audit
from vlm_culture.errors import StudyError, Unavailable, suggest_name
from vlm_culture.figures.exports import export_formatted_csv, render_response_picker, to_csv, to_html
from vlm_culture.figures.latex import to_latex
from vlm_culture.figures.palette import register_models
from vlm_culture.figures.style import PHONE, SLIDE, Chart, wrap_figure
from vlm_culture.figures.tables import describe_marks, format_for_display, shorten_names, truncate_rows
from vlm_culture.report.artifacts import BOOK_ROOT, find_staging_directory, open_audit
from vlm_culture.report.parameters import list_assigned_names
from vlm_culture.result import Provenance
from vlm_culture.store import compute_hash
from vlm_culture.studies.registry import import_studies

_MAX_ROWS = 250
_REFERENCE_PAGES = {"Glossary": "book/glossary.html", "Provenance": "notebooks/provenance.html"}
_PHONE_MEDIA_QUERY = "(max-width: 740px)"  # below this width, the text of a PAPER figure is too small
_SUBSTITUTE_CAVEAT = (
    "A result on a substitute model or dataset cannot confirm or refute the paper's result on the original."
)
_INJECTED_CELL_HEADER = "# Parameters\n"


class Page:
    """Opens a study for a notebook, as ``audit``, and displays its results with their provenance.

    Where a method takes ``of``, that is the source of the provenance: a table's name, or Scores or Answers. The
    default is what ``basis`` was given or, before that, every table that was requested.

    Parameters
    ----------
    study
        A study file, or the name of a shipped study.
    **options
        Those of ``load_study``. None leaves the study's setting.
    """

    def __init__(self, study: str = "default", **options: Any) -> None:
        _validate_injected_parameters(["study", *OPTIONS])
        options = {name: value for name, value in options.items() if value is not None}
        self._staging_directory = directory = find_staging_directory(study)  # None outside a build
        self.audit = open_audit(directory) if directory and not options else Audit(study, **options)
        self._default_provenance: Provenance | None = None
        register_models(entry.label for entry in self.audit.study.models)

    @classmethod
    def from_parameters(cls, variables: Mapping[str, Any], *, exclude: Sequence[str] = ()) -> Page:
        """Open the page with a notebook's parameters.

        Parameters
        ----------
        variables
            The notebook's ``globals()``. ``study`` is read, and each variable that has an option's name.
        exclude
            Names of options that the notebook uses for another purpose.

        Returns
        -------
        Page
        """
        options = {name: variables.get(name) for name in OPTIONS if name not in exclude}
        return cls(variables.get("study", "default"), **options)

    def say(self, sentences: str | Iterable[str], *, folded_title: str = "") -> None:
        """Display text.

        Parameters
        ----------
        sentences
            A string for a paragraph, or several for a bulleted list.
        folded_title
            If given, the text is folded under this title.
        """
        html = f"<p>{_render_text(sentences)}</p>" if isinstance(sentences, str) else _render_bullets(sentences)
        _display_html(_render_folded(html, folded_title))

    def basis(self, of: Any, *, study: str | None = None) -> None:
        """Display the page's models, data and methods, and name substitutes as such.

        Parameters
        ----------
        of
            The source of the provenance, which becomes the default for later calls.
        study
            The study whose caveat and paper apply. Scores and Answers carry neither.
        """
        provenance = self._get_provenance(of)
        if study:
            definition = import_studies()[study]
            provenance = replace(provenance, caveat=definition.caveat, is_replication=bool(definition.paper))
        self._default_provenance = provenance
        sentences = [provenance.format_caption(), *(dataset.limitations for dataset in provenance.datasets)]
        if provenance.substitute_models or any(dataset.is_substitute for dataset in provenance.datasets):
            sentences.append(_SUBSTITUTE_CAVEAT)
        html = _render_text(" ".join(dict.fromkeys(filter(None, sentences))))
        if self._staging_directory:
            html += " " + " · ".join(self._render_link(path, label) for label, path in _REFERENCE_PAGES.items())
        if provenance.methods:
            html += _render_folded(f"<p>{_render_text(' '.join(provenance.methods))}</p>", "Method")
        _display_html(f'<div class="basis">{html}</div>')

    def figure(
        self,
        chart: Any,
        of: Any = None,
        *,
        caveat: str | None = None,
        title: str = "",
        description: str = "",
        rows: pd.DataFrame | None = None,
        note: str = "",
        anchor: str = "",
    ) -> None:
        """Display a chart. A build also renders it for a phone and, with ``slides: true``, for a slide.

        Parameters
        ----------
        chart
            A Chart; a matplotlib Figure, Axes or array of Axes; or a seaborn grid.
        of
            The source of the provenance in the footer.
        caveat
            Replaces the study's caveat in the footer.
        title, description, rows
            Unless ``chart`` is a Chart: its title (required), its alternative text, and the plotted rows, whose models
            the footer names.
        note
            Sentences that explain marks, such as a dashed line. They are drawn inside the image.
        anchor
            The figure's HTML ID, for links of the form ``page.html#anchor``. See ``table``.
        """
        if not isinstance(chart, Chart):
            if not title:
                raise StudyError("`page.figure` needs `title=` for a matplotlib or seaborn figure.")
            chart = wrap_figure(chart, title=title, description=description, rows=rows)
        provenance = self._get_provenance(of).filter_by_rows(chart.rows)
        footer = " ".join(filter(None, [shorten_names(note), provenance.format_caption(), caveat or provenance.caveat]))
        contents = chart.render(footer, ("png", "pdf") if self._staging_directory else ("png",))
        stem = _create_file_stem(chart.title, [footer, chart.description])
        links = [self._save_file(f"figures/{stem}.{suffix}", contents[suffix], suffix.upper()) for suffix in contents]
        alt_text = _render_text(f"{chart.title}. {chart.description}")
        html = f'<img alt="{alt_text}" src="data:image/png;base64,{base64.b64encode(contents["png"]).decode()}">'
        can_reshape = self._staging_directory and chart.redraw
        if can_reshape and self.audit.study.slides:
            slide = chart.with_shape(SLIDE).render(footer, ("png",))["png"]
            links.append(self._save_file(f"figures/slide/{stem}.png", slide, "Slide"))
        if can_reshape and chart.fits_phone:
            phone_path = f"figures/phone/{stem}.png"
            self._save_file(phone_path, chart.with_shape(PHONE).render(footer, ("png",))["png"])
            source = f'<source media="{_PHONE_MEDIA_QUERY}" srcset="{self._get_url(phone_path)}">'
            html = f"<picture>{source}{html}</picture>"
        elif can_reshape:  # the stylesheet lets a phone scroll it at a legible size
            html = f'<div class="scroll" tabindex="0" style="--figure-width: {chart.shape.width:.2f}">{html}</div>'
        _display_html(f'<div class="chart"{_render_id(anchor)}>{html}</div>{self._render_downloads(links)}')

    def table(
        self,
        name: str,
        rows: pd.DataFrame | None = None,
        *,
        title: str,
        folded: bool = False,
        layout: Callable[[pd.DataFrame], pd.DataFrame] | None = None,
        of: Any = None,
        note: str = "",
        anchor: str = "",
    ) -> None:
        """Display a table, unless it is empty.

        A build links the displayed cells as CSV and LaTeX, the unrounded ``rows``, and the whole table ``name``.

        Parameters
        ----------
        name
            The table's name.
        rows
            The rows to display. By default, the whole table, up to 250 rows.
        title
            The heading.
        folded
            Whether the table starts collapsed.
        layout
            Rearranges ``rows`` after their models and datasets have been read for the caption.
        of
            The source of the provenance. By default, the table ``name``.
        note
            Sentences that explain columns or marks, for the caption. Brackets, dashes and q are explained by default.
        anchor
            The table's HTML ID, for links of the form ``page.html#anchor``. It is converted to lower case, and each
            run of characters other than ASCII letters and digits becomes a hyphen.
        """
        rows = self.audit.table(name) if rows is None else rows
        if rows.empty:
            return
        provenance = self._get_provenance(name if of is None else of).filter_by_rows(rows)
        title, caption = shorten_names(title), provenance.format_caption()
        unrounded_csv = to_csv(rows) if self._staging_directory else ""  # before `layout` can modify `rows`
        rows = layout(rows) if layout else rows
        displayed_rows = truncate_rows(rows, _MAX_ROWS)
        if len(displayed_rows) < len(rows):
            selection = ", the first of each model" if "model" in rows else ""
            caption += f" {len(displayed_rows)} of {len(rows):,} rows{selection}."
        cells = format_for_display(displayed_rows, provenance)
        caption = " ".join(filter(None, [note, describe_marks(cells, f"{title} {note}"), caption]))
        html = to_html(cells, [self._get_url(path) for path in displayed_rows.get("page", [])])
        body = f'<div class="scroll" tabindex="0">{html}</div><p class="source">{_render_text(caption)}</p>'
        if self._staging_directory:
            stem = _create_file_stem(title, [caption, html, unrounded_csv])
            latex = to_latex(cells, f"{title}. {caption}")
            csv_text = export_formatted_csv(format_for_display(displayed_rows, provenance, keep_subjects=True))
            links = [
                self._save_file(f"tables/shown/{stem}.csv", csv_text.encode(), "CSV"),
                self._save_file(f"tables/shown/{stem}.tex", latex.encode(), "LaTeX"),
                self._save_file(f"tables/rows/{_slugify(name)}/{stem}.csv", unrounded_csv.encode(), "Unrounded rows"),
            ]
            if (self._staging_directory / "tables" / f"{name}.csv").exists():
                links.append(self._render_link(f"tables/{name}.csv", "Full data"))
            body += self._render_downloads(links)
        attributes = _render_id(anchor) + ("" if folded else " open")
        _display_html(f'<details class="result"{attributes}><summary>{escape(title)}</summary>{body}</details>')

    def show_responses(self, examples: pd.DataFrame) -> None:
        """Display menus that select a person and two contexts among ``examples``: see ``render_response_picker``."""
        _display_html(render_response_picker(examples.assign(model=examples["model"].map(shorten_names))))

    def show_item_heading(self, item: str, description: str) -> None:
        """Display the heading of a paper's table or figure. The ``item`` 'Table 6' gets the anchor ``table-6``."""
        anchor, text = _slugify(item), _render_text(f"{item}: {description}")
        _display_html(f'<h3 id="{anchor}">{text}<a class="headerlink" href="#{anchor}" title="Link to this">#</a></h3>')

    def show_findings(self, findings: Iterable[Sequence[str]]) -> None:
        """Display (page path, sentence) pairs as a list, each with a link to its page."""
        items = [
            f"<li>{_render_text(text)} {self._render_link(path, 'Evidence') if self._get_url(path) else ''}</li>"
            for path, text in findings
        ]
        _display_html(f"<ul>{''.join(items)}</ul>")

    def show_links(self, rows: Iterable[Sequence[str]], *, folded_title: str = "") -> None:
        """Display (page path, label, text) triples as a numbered list, with a bullet for each line of the text."""
        items = [
            f"<li><b>{self._render_link(path, label)}</b>{_render_bullets(text.splitlines())}</li>"
            for path, label, text in rows
        ]
        _display_html(_render_folded(f"<ol>{''.join(items)}</ol>", folded_title))

    @contextmanager
    def if_available(self) -> Iterator[None]:
        """Catch Unavailable in the block, and display its message instead."""
        try:
            yield
        except Unavailable as error:
            _display_html(f'<p class="unavailable">Not shown. {escape(str(error))}</p>')

    def _get_provenance(self, source: Any) -> Provenance:
        if isinstance(source, str):
            return self.audit.result(source).provenance
        if source is None:
            return self._default_provenance or self.audit.merge_table_provenance()
        default = self._default_provenance or Provenance()
        return replace(Provenance.from_value(source), caveat=default.caveat, is_replication=default.is_replication)

    def _get_url(self, path: str) -> str:
        """Return the URL of a ``path`` in the book, or an empty string outside a build."""
        return f"{BOOK_ROOT}{path}" if self._staging_directory and path else ""

    def _render_link(self, path: str, label: str) -> str:
        url = self._get_url(path)
        return f'<a href="{escape(url)}">{escape(label)}</a>' if url else escape(label)

    def _save_file(self, path: str, content: bytes, label: str = "") -> str:
        """Write a file of the book, and return a link to it. The build's cache keeps only the files that are linked."""
        if self._staging_directory:
            (self._staging_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (self._staging_directory / path).write_bytes(content)
        return self._render_link(path, label)

    def _render_downloads(self, links: Sequence[str]) -> str:
        return f'<p class="source">Download: {" · ".join(links)}</p>' if self._staging_directory else ""


def _validate_injected_parameters(option_names: list[str]) -> None:
    """Reject a parameter that is neither an option nor assigned by an earlier cell. papermill only warns of it."""
    shell = get_ipython()
    sources = shell.user_ns.get("In", []) if shell else []
    injected_indices = [index for index, source in enumerate(sources) if source.startswith(_INJECTED_CELL_HEADER)]
    if not injected_indices:
        return
    *earlier_sources, injected_source = sources[: injected_indices[-1] + 1]
    valid_names = [*option_names, *(name for source in earlier_sources for name in list_assigned_names(source))]
    for name in list_assigned_names(injected_source):
        if name not in valid_names:
            raise StudyError(f"This notebook has no parameter '{name}'. {suggest_name(name, valid_names)}")


def _slugify(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", shorten_names(text).lower()).strip("-")


def _render_id(anchor: str) -> str:
    return f' id="{_slugify(anchor)}"' if anchor else ""


def _create_file_stem(title: str, content: Sequence[str]) -> str:
    return f"{_slugify(title)[:60]}-{compute_hash([title, *content])[:6]}"


def _render_text(text: str) -> str:
    return escape(shorten_names(text))


def _render_bullets(lines: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{_render_text(line)}</li>" for line in lines) + "</ul>"


def _render_folded(html: str, title: str) -> str:
    return f'<details class="result"><summary>{escape(title)}</summary>{html}</details>' if title else html


def _display_html(html: str) -> None:
    display({"text/html": f'<div class="vlm tex2jax_ignore mathjax_ignore">{html}</div>'}, raw=True)
