"""Reads and sets the values in a notebook's ``parameters`` cell."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import nbformat

PARAMETERS_TAG, INJECTED_TAG = "parameters", "injected-parameters"


def list_assigned_names(source: str) -> list[str]:
    """Return the variables that a cell assigns, or none if it has a syntax error."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return []
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def has_study_parameter(notebook: Any) -> bool:
    return any("study" in list_assigned_names(cell.source) for cell in _list_parameter_cells(notebook))


def set_parameters(notebook: Any, values: Mapping[str, Any], comment: str = "") -> None:
    """Write ``values`` into the ``parameters`` cell, and delete papermill's cell, which would override later edits.

    Parameters
    ----------
    notebook
        It is modified. If it has no ``parameters`` cell, one is inserted before the first code cell.
    values
        Python literals by parameter name.
    comment
        If given, replaces the comment after each of these assignments.
    """
    notebook.cells = [cell for cell in notebook.cells if INJECTED_TAG not in cell.metadata.get("tags", [])]
    if values and not _list_parameter_cells(notebook):
        index = next((index for index, cell in enumerate(notebook.cells) if cell.cell_type == "code"), 1)
        metadata = {"tags": [PARAMETERS_TAG, "hide-cell"]}
        notebook.cells.insert(index, nbformat.v4.new_code_cell(id=PARAMETERS_TAG, metadata=metadata))
    for name, value in values.items():
        cell = _list_parameter_cells(notebook)[0]
        cell.source = _set_assignment(cell.source, name, value, comment)


def _list_parameter_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if PARAMETERS_TAG in cell.metadata.get("tags", [])]


def _set_assignment(source: str, name: str, value: Any, comment: str) -> str:
    """Replace the value of the last assignment to ``name``, or append an assignment.

    >>> print(_set_assignment("probe = None  # a name", "probe", "jobs", ""))
    probe = 'jobs'  # a name
    """
    suffix = f"  # {comment}" if comment else ""
    node = _find_assigned_value(source, name)
    if node is None or node.end_lineno is None:
        return f"{source.rstrip()}\n{name} = {value!r}{suffix}".lstrip()
    lines = source.encode().split(b"\n")  # ast's column offsets count bytes
    before = lines[node.lineno - 1][: node.col_offset].decode()
    after = lines[node.end_lineno - 1][node.end_col_offset :].decode()
    if comment and re.fullmatch(r"\s*(#.*)?", after):
        after = suffix
    lines[node.lineno - 1 : node.end_lineno] = [f"{before}{value!r}{after}".encode()]
    return b"\n".join(lines).decode()


def _find_assigned_value(source: str, name: str) -> ast.expr | None:
    try:
        statements = ast.parse(source).body
    except SyntaxError:  # IPython's magics
        return None
    for statement in reversed(statements):
        match statement:
            case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), _, value) if target == name:
                return value
    return None
