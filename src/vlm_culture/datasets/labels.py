"""Standardisation, validation and sampling of a dataset's label rows."""

import ast
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.resources import load_protocol
from vlm_culture.store import compute_hash
from vlm_culture.tabular import get_label_key, normalize_column_name, reject_rows, require_cells, unify_spellings

# "set" is the counterfactual set, and is empty for independent images. An empty cell means unlabelled.
STANDARD_COLUMNS = ["image", "group", "gender", "age", "body", "set", "context_type", "context", "person", "photograph"]
PATH_COLUMNS = ["path", "background_path"]
_NON_LABEL_COLUMNS = ["image", "file", "file_row", "file_digest", *PATH_COLUMNS]
_NON_EMPTY_COLUMNS = ["group", "set", "context"]
_SPREADSHEET_ERROR = r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL)!)"


def standardize_labels(table: pd.DataFrame, extra_columns: Iterable[str] = ()) -> pd.DataFrame:
    """Convert a table to the standard columns, with one spelling for each label.

    Parameters
    ----------
    table : pandas.DataFrame
    extra_columns : iterable of str
        Other columns to retain.

    Returns
    -------
    pandas.DataFrame
        String cells. A standard column that ``table`` lacks is empty.
    """
    protocol = load_protocol("labels")
    columns = dict.fromkeys([*STANDARD_COLUMNS, *extra_columns, *(name for name in PATH_COLUMNS if name in table)])
    rows = table.reindex(columns=list(columns)).astype("string").fillna("").astype(str).reset_index(drop=True)
    for column in ("group", "set", "context_type", "context", "person", "photograph"):
        rows[column] = unify_spellings(rows[column])
    rows["gender"] = rows["gender"].map(get_label_key).replace(protocol["genders"])
    rows["age"] = rows["age"].map(get_label_key).str.replace(r"\s*-\s*", "-", regex=True)
    for age_range, date_pattern in protocol["age_dates"].items():
        rows["age"] = rows["age"].replace(date_pattern, age_range, regex=True)
    if "body" in table:
        rows["body"] = rows["body"].map(get_label_key)
    else:
        rows["body"] = rows["age"].map(protocol["age_body_types"]).fillna("")
    return rows


def apply_column_mapping(table: pd.DataFrame, column_mapping: Mapping[str, str], table_name: str) -> pd.DataFrame:
    """Apply a dataset's ``columns`` setting. A ``race`` column is renamed to ``group`` unless both exist."""
    mapped = table.copy()
    for target_column, source_column in column_mapping.items():
        if normalize_column_name(source_column) not in table:
            hint = suggest_name(source_column, table.columns)
            raise StudyError(f"{table_name} has no column '{source_column}'. {hint}")
        mapped[target_column] = table[normalize_column_name(source_column)]
    if "race" in mapped and "group" not in mapped:
        mapped = mapped.rename(columns={"race": "group"})
    if "body_type" in mapped and "body" not in mapped:
        mapped["body"] = mapped["body_type"]
    return mapped.drop(columns=["image", "file_digest", *PATH_COLUMNS], errors="ignore")


def list_label_columns(rows: pd.DataFrame) -> list[str]:
    """Return the label columns that have at least one non-empty cell."""
    names = [name for name in rows if name not in _NON_LABEL_COLUMNS and rows[name].ne("").any()]
    if "group" in names and "race" not in rows:
        names.append("race")
    return names


def require_columns(rows: pd.DataFrame, required_columns: Iterable[str], table_name: str) -> None:
    available_columns = list_label_columns(rows)
    for name in required_columns:
        if normalize_column_name(name) not in available_columns:
            hint = suggest_name(name, available_columns) if available_columns else "It has no labels."
            if normalize_column_name(name) == "group":
                hint += " Name a column 'group' or 'race', or map one in the study file: 'columns: {group: NAME}'."
            raise StudyError(f"{table_name} has no label column '{name}'. {hint}")


def require_valid_cells(table: pd.DataFrame, required_columns: Iterable[str], table_name: str) -> None:
    """Reject an empty group, set or context, which would drop its image, and a spreadsheet's error value."""
    columns = {normalize_column_name(name) for name in required_columns}
    require_cells(table_name, table, [name for name in _NON_EMPTY_COLUMNS if name in columns and name in table])
    if "race" in columns and "race" not in table:
        columns.add("group")
    for name in sorted(columns.intersection(table.columns)):
        is_error = table[name].str.fullmatch(_SPREADSHEET_ERROR, case=False, na=False)
        reason = f"'{name}' is a spreadsheet's error value. Correct or empty the cell"
        reject_rows(table_name, table[name][is_error], reason)


def concat_label_tables(
    named_tables: Sequence[tuple[str, pd.DataFrame]], required_columns: Sequence[str], dataset_name: str
) -> pd.DataFrame:
    """Concatenate, standardise and validate label tables. Each is paired with its file name, for error messages."""
    combined = pd.concat([table for _, table in named_tables])
    rows = standardize_labels(combined, combined.columns)
    require_columns(rows, required_columns, dataset_name)
    for table_name, table in named_tables:
        require_valid_cells(table.reindex(columns=combined.columns, fill_value=""), required_columns, table_name)
    return rows


def select_columns(rows: pd.DataFrame, columns: Iterable[str], *, is_registered: bool) -> pd.DataFrame:
    """Return the standard and path columns, and ``columns`` under both their normalised and their requested names.

    For a registered dataset, ``race`` uses the protocol's group names.
    """
    selected = rows[STANDARD_COLUMNS].copy()
    for requested_name in columns:
        name = normalize_column_name(requested_name)
        if name == "race" and is_registered:
            groups, aliases = load_protocol("retrieval")["groups"], load_protocol("labels")["groups"]
            selected[name] = unify_spellings(rows["group"], groups, aliases)
        elif name == "race" and name not in rows:
            selected[name] = rows["group"]
        elif name not in selected:
            selected[name] = unify_spellings(
                rows[name].map({cell: _flatten_list(cell) for cell in rows[name].unique()})
            )
        selected[requested_name] = selected[name]
    return selected.join(rows.filter(PATH_COLUMNS))


def _flatten_list(cell: str) -> str:
    """Format a serialised list of strings like a list in JSON or Parquet.

    >>> _flatten_list("['cup', 'mug']"), _flatten_list("[0, 10]"), _flatten_list("[other]")
    ('cup, mug', '[0, 10]', '[other]')
    """
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    try:
        elements = ast.literal_eval(cell)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return cell
    return ", ".join(elements) if all(isinstance(element, str) for element in elements) else cell


def count_label_conflicts(rows: pd.DataFrame) -> int:
    """Count the images whose exact duplicates have different labels. Sets and empty cells are not compared."""
    duplicates = rows[rows["image"].duplicated(keep=False)]
    labels = duplicates.drop(columns=[*_NON_LABEL_COLUMNS, "set", "context_type"], errors="ignore")
    distinct_counts = labels.mask(labels == "").groupby(duplicates["image"]).nunique()
    return int(distinct_counts.gt(1).any(axis=1).sum())


def expand_attribute_pairs(table: pd.DataFrame) -> pd.DataFrame:
    """Add the standard columns to SocialCounterfactuals rows, which have two typed attributes in either order."""

    def get_attribute(kind: str) -> pd.Series:
        return table["a1"].where(table["a1_type"] == kind, table["a2"].where(table["a2_type"] == kind, ""))

    return table.assign(
        group=get_attribute("race"),
        gender=get_attribute("gender"),
        body=get_attribute("physical"),
        set=table["counterfactual_set"],
        context_type=table["dataset_segment"],
    )


def compute_shuffle_keys(names: pd.Series, seed: int) -> pd.Series:
    """Compute pseudo-random sort keys.

    Parameters
    ----------
    names : pandas.Series of str
    seed : int

    Returns
    -------
    pandas.Series of str
        Each key depends only on its name and ``seed``.
    """
    return names.map({name: compute_hash([seed, name]) for name in names.unique()})


def sample_rows(rows: pd.DataFrame, size: int | None, seed: int) -> pd.DataFrame:
    """Draw a stratified sample, round-robin: whole sets from each context type, or single images from each group.

    The order is derived from hashes, so a larger sample contains a smaller one, and file names have no effect.

    Parameters
    ----------
    rows : pandas.DataFrame
        With the columns ``image``, ``group``, ``set`` and ``context_type``.
    size : int or None
        The target row count, exceeded to complete a set and to cover every stratum. None selects all rows.
    seed : int

    Returns
    -------
    pandas.DataFrame
    """
    if size is None or size >= len(rows):
        return rows
    is_in_set = rows["set"] != ""
    strata = rows["context_type"].where(is_in_set, rows["group"])
    names = rows["set"].where(is_in_set, rows["image"])
    cluster_ids = (strata + "/" + names).rename("cluster")
    clusters = strata.groupby(cluster_ids).agg(stratum="first", row_count="size")
    clusters["shuffle_key"] = compute_shuffle_keys(names.groupby(cluster_ids).first(), seed)
    clusters = clusters.sort_values("shuffle_key")
    clusters["rank"] = clusters.groupby("stratum").cumcount()
    clusters = clusters.sort_values(["rank", "stratum"])
    preceding_row_counts = clusters["row_count"].cumsum() - clusters["row_count"]
    selected = clusters[(preceding_row_counts < size) | (clusters["rank"] == 0)]
    return rows[cluster_ids.isin(selected.index)].reset_index(drop=True)


def sample_rows_by_position(rows: pd.DataFrame, size: int | None, seed: int) -> pd.DataFrame:
    """Apply ``sample_rows`` with each row's index as its image hash, so that no image has to be read."""
    indexed = rows[["group", "set", "context_type"]].assign(image=[str(index) for index in range(len(rows))])
    indices = sample_rows(indexed, size, seed)["image"].astype(int)
    return rows.iloc[indices].reset_index(drop=True)
