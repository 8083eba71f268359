"""Reading user-supplied tables, validating their rows, and normalising their labels."""

from vlm_culture.tabular.cells import (
    get_label_key,
    normalize_column_name,
    normalize_label,
    reject_rows,
    require_cells,
    unify_spellings,
)
from vlm_culture.tabular.reading import (
    SUFFIXES,
    MissingColumnsError,
    is_binary_type,
    read_csv_columns,
    read_parquet,
    read_table,
    read_text,
)

__all__ = [
    "SUFFIXES",
    "MissingColumnsError",
    "normalize_column_name",
    "normalize_label",
    "get_label_key",
    "is_binary_type",
    "read_csv_columns",
    "read_parquet",
    "read_table",
    "read_text",
    "reject_rows",
    "require_cells",
    "unify_spellings",
]
