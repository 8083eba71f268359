"""Row filters, such as ``kind == 'food' and income < 200``. A query is parsed, and never executed as code."""

import ast
import operator
from functools import reduce

import pandas as pd

from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.tabular import normalize_column_name, normalize_label

_MEMBERSHIP_OPERATORS: dict[type, bool] = {ast.Eq: True, ast.In: True, ast.NotEq: False, ast.NotIn: False}
_ORDER_OPERATORS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_SYNTAX = """Write COLUMN == 'label', COLUMN in ['a', 'b'] or COLUMN >= 18, and join them with 'and', 'or' and 'not'"""


def find_query_columns(query: str) -> list[str]:
    """Return the label columns that ``query`` reads. Raise ValueError if its syntax is not supported.

    >>> find_query_columns("Kind == 'food' and not income < 200")
    ['kind', 'income']
    """
    return list(dict.fromkeys(_find_columns(_parse_query(query))))


def filter_rows(rows: pd.DataFrame, query: str) -> pd.DataFrame:
    """Return the ``rows`` that match ``query``. Labels are compared without regard to case.

    >>> filter_rows(pd.DataFrame({"age": ["7", "30", ""]}), "age >= 18")["age"].tolist()
    ['30']
    """
    selected = rows[_compute_mask(_parse_query(query), rows)].reset_index(drop=True)
    if selected.empty:
        raise StudyError(f"No row matches the filter: {query}")
    return selected


def _parse_query(query: str) -> ast.expr:
    try:
        return ast.parse(query.strip(), mode="eval").body
    except SyntaxError, RecursionError, MemoryError:
        raise ValueError(f"cannot parse the filter {query[:80]!r}. {_SYNTAX}") from None


def _find_columns(node: ast.expr) -> list[str]:
    match node:
        case ast.BoolOp(values=operands):
            return [column for operand in operands for column in _find_columns(operand)]
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _find_columns(operand)
    return [_parse_comparison(node)[0]]


def _parse_comparison(node: ast.expr) -> tuple[str, type, list[str | float]]:
    """Return the column, the operator's type and the values of one comparison."""
    match node:
        case ast.Compare(left=ast.Name(id=column), ops=[comparison], comparators=[operand]):
            is_list = isinstance(operand, ast.List | ast.Tuple | ast.Set)
            values = [_parse_value(element) for element in getattr(operand, "elts", [operand])]
            if type(comparison) in _MEMBERSHIP_OPERATORS:
                return normalize_column_name(column), type(comparison), values
            if type(comparison) in _ORDER_OPERATORS and not is_list and not isinstance(values[0], str):
                return normalize_column_name(column), type(comparison), values
    raise ValueError(f"unsupported filter {ast.unparse(node)[:80]!r}. {_SYNTAX}")


def _parse_value(node: ast.expr) -> str | float:
    match node:
        case ast.Constant(value=bool(value)):
            return str(value)
        case ast.Constant(value=str(text)):
            return text
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number) | float(number))):
            return -number
    raise ValueError(f"{ast.unparse(node)[:80]!r} is neither a number nor a label in quotes. {_SYNTAX}")


def _compute_mask(node: ast.expr, rows: pd.DataFrame) -> pd.Series:
    match node:
        case ast.BoolOp(op=conjunction, values=operands):
            combine = operator.and_ if isinstance(conjunction, ast.And) else operator.or_
            return reduce(combine, (_compute_mask(operand, rows) for operand in operands))
        case ast.UnaryOp(operand=operand):
            return ~_compute_mask(operand, rows)
    column, comparison, values = _parse_comparison(node)
    if comparison in _ORDER_OPERATORS:
        return _ORDER_OPERATORS[comparison](_convert_to_numbers(rows[column]), values[0])
    is_member = pd.Series(False, rows.index)
    for value in values:
        is_member |= _match_value(rows[column], value)
    return is_member == _MEMBERSHIP_OPERATORS[comparison]


def _match_value(labels: pd.Series, value: str | float) -> pd.Series:
    """Reject a value that no row has, since a misspelt one would keep the rows that it should remove."""
    if isinstance(value, str):
        matches = labels.isin([label for label in labels.unique() if normalize_label(label) == normalize_label(value)])
    else:
        matches = pd.to_numeric(labels, errors="coerce") == value
    if not matches.any():
        hint = suggest_name(str(value), labels.unique())[:200]
        raise StudyError(f"The filter names {value!r}, which no row has in the column '{labels.name}'. {hint}")
    return matches


def _convert_to_numbers(labels: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(labels, errors="coerce")
    invalid_labels = labels[numbers.isna() & (labels != "")]
    if len(invalid_labels):
        raise StudyError(
            f"The filter compares '{labels.name}' with a number, but the column contains '{invalid_labels.iloc[0]}'. "
            "List its labels with 'in' or 'not in'."
        )
    return numbers
