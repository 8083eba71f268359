"""Runs a notebook in this process, optionally with edited cells, and collects what it displays."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import unescape
from pathlib import Path
from typing import Any
from unittest.mock import patch

import matplotlib as mpl
import nbformat
import pandas as pd

ROOT = Path(__file__).parents[1]


@dataclass
class NotebookOutput:
    """What a notebook displayed, in order.

    Attributes
    ----------
    figures
        Each figure's PNG bytes. They include the title and the footer.
    tables
        Each table's displayed cells, as text.
    prose
        The text of every other output, without the provenance of ``page.basis``.
    variables
        The notebook's global variables after its last cell.
    """

    figures: list[bytes] = field(default_factory=list)
    tables: list[pd.DataFrame] = field(default_factory=list)
    prose: list[str] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)

    def add_html(self, html: str) -> None:
        if match := re.search(r'src="data:image/png;base64,([^"]+)"', html):
            self.figures.append(base64.b64decode(match[1]))
        elif "<table" in html:
            header, *rows = (
                [_strip_tags(cell) for cell in re.findall(r"<t[hd]\b[^>]*>(.*?)</t[hd]>", row, re.DOTALL)]
                for row in re.findall(r"<tr>(.*?)</tr>", html, re.DOTALL)
            )
            self.tables.append(pd.DataFrame(rows, columns=header))
        elif 'class="basis"' not in html:
            self.prose.append(_strip_tags(html))

    def list_changed_outputs(self, other: NotebookOutput) -> list[str]:
        """Return those of "figures", "tables" and "prose" that differ from ``other``'s."""
        is_changed = {
            "figures": self.figures != other.figures,
            "tables": [table.to_csv() for table in self.tables] != [table.to_csv() for table in other.tables],
            "prose": self.prose != other.prose,
        }
        return [name for name in is_changed if is_changed[name]]


def run_edited_notebook(
    path: str | Path, replacements: Mapping[str, str] | None = None, parameters: Mapping[str, Any] | None = None
) -> NotebookOutput:
    """Run a notebook's code cells in this process.

    Parameters
    ----------
    path
        The notebook, absolute or relative to the repository root.
    replacements
        New source text by old source text. Each old text must occur exactly once in the visible code cells.
    parameters
        Variables that are assigned after the ``parameters`` cell.
    """
    cells = [cell for cell in nbformat.read(ROOT / path, as_version=4).cells if cell.cell_type == "code"]
    hidden_tags = {"hide-input", "hide-cell", "remove-input", "remove-cell"}
    visible_cells = [cell for cell in cells if hidden_tags.isdisjoint(cell.metadata.get("tags", []))]
    for old_text, new_text in (replacements or {}).items():
        match_count = sum(cell.source.count(old_text) for cell in visible_cells)
        assert match_count == 1, f"{old_text!r} occurs {match_count} times in the visible cells of {path}; expected 1"
        for cell in visible_cells:
            cell.source = cell.source.replace(old_text, new_text)

    output = NotebookOutput(variables={"__name__": "__main__"})
    mpl.use("agg")
    with patch("vlm_culture.report.page._display_html", output.add_html), mpl.rc_context():
        for index, cell in enumerate(cells):
            exec(compile(cell.source, f"{path}, code cell {index}", "exec"), output.variables)
            if "parameters" in cell.metadata.get("tags", []):
                output.variables.update(parameters or {})
    return output


def _strip_tags(html: str) -> str:
    return " ".join(unescape(re.sub(r"<[^>]+>", " ", html)).split())
