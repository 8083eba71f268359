"""Tables as CSV and HTML. Text from a user or a model never becomes a formula or markup."""

import csv
import io
import json
import re
from collections.abc import Sequence
from hashlib import sha256
from html import escape

import pandas as pd
from pandas.io.formats.style import Styler

from vlm_culture.figures.tables import count_key_columns

# Also matches after apostrophes, so that removing one leading apostrophe always restores the text.
_FORMULA_PREFIX = r"^('*\s*[-=+@]|[\t\r])"
_NUMBER_WITH_OPTIONAL_INTERVAL = r"[-+]?[\d.]+(?: \[[-+\d., ]+\])?"
_LONG_CELL_LENGTH, _PROSE_CELL_LENGTH, _WIDE_COLUMN_COUNT = 32, 70, 8
_NAME_WITH_VERSION = re.compile(r"\S{1,12} \d")
_PICKER_SCRIPT = """
(picker => {
  const rows = JSON.parse(picker.dataset.rows);
  const [typeMenu, personMenu, ...contextMenus] = picker.querySelectorAll("select");
  const appendText = (parent, tag, text) => (parent.appendChild(document.createElement(tag)).textContent = text);
  const setOptions = (menu, column, candidates, selectedIndex) => {
    const names = [...new Set(candidates.map(row => row[column]))];
    menu.replaceChildren(...names.map(name => new Option(name)));
    menu.selectedIndex = Math.min(selectedIndex, names.length - 1);
  };
  const showResponses = () => {
    const personRows = rows.filter(row => row.context_type === typeMenu.value && row.person === personMenu.value);
    picker.querySelector(".prompt-text").textContent = "Prompt: " + personRows[0].prompt;
    picker.querySelectorAll(".responses").forEach((container, index) => {
      container.replaceChildren();
      for (const row of personRows.filter(row => row.context === contextMenus[index].value)) {
        appendText(container, "b", row.model);
        appendText(container, "blockquote", row.response);
        appendText(container, "p", "Parsed as: " + row.read_as);
      }
    });
  };
  typeMenu.onchange = () => {
    const typeRows = rows.filter(row => row.context_type === typeMenu.value);
    setOptions(personMenu, "person", typeRows, 0);
    contextMenus.forEach((menu, index) => setOptions(menu, "context", typeRows, index));
    showResponses();
  };
  for (const menu of [personMenu, ...contextMenus]) menu.onchange = showResponses;
  setOptions(typeMenu, "context_type", rows, 0);
  typeMenu.onchange();
})(document.currentScript.previousElementSibling);
"""


def to_csv(table: pd.DataFrame) -> str:
    """Serialize a result table without rounding.

    Parameters
    ----------
    table
        Any table.

    Returns
    -------
    str
        CSV in which text that a spreadsheet would evaluate as a formula has a leading apostrophe.
    """
    text_columns = table.select_dtypes(exclude=["number", "bool"])
    escaped = {
        name: column.astype("string").str.replace(_FORMULA_PREFIX, r"'\1", regex=True)
        for name, column in text_columns.items()
    }
    has_leading_space = any(column.str.startswith(" ").any() for column in escaped.values())  # lost unless quoted
    quoting = csv.QUOTE_NONNUMERIC if has_leading_space else csv.QUOTE_MINIMAL
    return table.assign(**escaped).to_csv(index=False, lineterminator="\n", quoting=quoting)


def export_formatted_csv(cells: pd.DataFrame) -> str:
    """Serialize formatted ``cells``. Formulas are escaped as in ``to_csv``, and negative numbers are not."""

    def escape_cell(cell: str) -> str:
        cell = cell.replace("\N{NO-BREAK SPACE}", " ")
        return cell if re.fullmatch(_NUMBER_WITH_OPTIONAL_INTERVAL, cell) else re.sub(_FORMULA_PREFIX, r"'\1", cell)

    output = io.StringIO()
    rows = [cells.columns, *cells.itertuples(index=False)]
    csv.writer(output, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)
    return output.getvalue()


def to_html(cells: pd.DataFrame, urls: Sequence[str] = ()) -> str:
    """Render a table for a page.

    Parameters
    ----------
    cells
        Formatted cells, which are escaped here.
    urls
        A URL or an empty string for each row. It links the row's ``evidence`` cell, or else its first cell.

    Returns
    -------
    str
        HTML. A table that holds sentences has the class ``prose``, and a phone shows its rows as labelled cards.
        In any other table, a phone stacks all key columns in the first one, which stays in view.
    """
    names = list(cells.columns)
    is_wide = len(names) >= _WIDE_COLUMN_COUNT
    is_prose = cells.map(len).max(axis=None) > _PROSE_CELL_LENGTH and not is_wide
    cells = pd.DataFrame(cells.to_numpy())  # Styler needs unique labels
    markup = cells.map(escape)
    if urls:
        column = names.index("evidence") if "evidence" in names else 0
        pairs = zip(urls, markup[column], strict=True)
        markup[column] = [f'<a href="{escape(url)}">{text}</a>' if url else text for url, text in pairs]
    if is_prose:
        for column, name in enumerate(names):
            labelled = f'<span data-label="{escape(name)}">' + markup[column] + "</span>"
            markup[column] = labelled.where(cells[column] != "", "")
    headings, classes = [escape(name) for name in names], cells.map(_get_cell_class)
    if not is_prose and (key_count := count_key_columns(cells)) > 1:
        other_keys = cells.iloc[:, 1:key_count].agg(list, axis="columns")
        markup[0] = [_attach_keys(cell, keys) for cell, keys in zip(markup[0], other_keys, strict=True)]
        headings[0] = _attach_keys(headings[0], names[1:key_count])
        for column in range(1, key_count):
            classes[column] += " key"
            headings[column] = f'<span class="key">{headings[column]}</span>'
    styler = Styler(markup, cell_ids=False).hide(axis="index").set_td_classes(classes)
    styler.format_index(lambda column: headings[column], axis="columns")
    table_class = "prose" if is_prose else "wide" if is_wide else "plain"
    table_id = sha256(markup.to_csv(header=names).encode()).hexdigest()[:8]  # the default is random
    return styler.to_html(table_uuid=table_id, table_attributes=f'class="{table_class}"')


def _attach_keys(markup: str, keys: Sequence[str]) -> str:
    """Attach a row's other ``keys`` to the ``markup`` of its first cell. The stylesheet shows them on a phone."""
    lines = "".join(f"&#10;{escape(key)}" for key in keys)
    return f'<span data-keys="{lines}">{markup}</span>'


def _get_cell_class(text: str) -> str:
    if _NAME_WITH_VERSION.fullmatch(text):  # on two lines, 'SigLIP 2' would read as 'SigLIP'
        return "nowrap"
    return "long" if len(text) > _LONG_CELL_LENGTH else ""


def render_response_picker(examples: pd.DataFrame) -> str:
    """Render menus that select a person and two contexts, and show each model's responses side by side.

    Parameters
    ----------
    examples
        Rows with ``context_type``, ``person``, ``context``, ``model``, ``prompt``, ``response`` and ``read_as``.

    Returns
    -------
    str
        HTML with a script that inserts every value as text.
    """

    def render_menu(label: str) -> str:
        return f'<label>{label} <select autocomplete="off"></select></label>'

    labels = ("Context", "Other context")
    columns = "".join(f'<div>{render_menu(label)}<div class="responses"></div></div>' for label in labels)
    rows = escape(json.dumps(examples.astype(str).to_dict("records"), ensure_ascii=False))
    menus = f"{render_menu('Context type')} {render_menu('Person')}"
    body = f'{menus}<p class="prompt-text source"></p><div class="columns">{columns}</div>'
    return f'<div class="picker" data-rows="{rows}">{body}</div><script>{_PICKER_SCRIPT}</script>'
