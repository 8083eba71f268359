"""Charts and table formatting. Nothing here computes a result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlm_culture.figures.palette import COLOURS, get_model_palette
from vlm_culture.figures.tables import (
    format_claims,
    pivot_shares,
    pivot_top_answers,
    pivot_traits,
    select_top_answers,
    select_top_countries,
)

if TYPE_CHECKING:
    from vlm_culture.figures.charts import dots, plot_heatmap, plot_tradeoffs, plot_world_map
    from vlm_culture.figures.style import STYLE, Chart

# Imported on first use, so that printing a table does not import matplotlib.
_LAZY_MODULES = {
    **dict.fromkeys(["dots", "plot_heatmap", "plot_tradeoffs", "plot_world_map"], "charts"),
    **dict.fromkeys(["STYLE", "Chart"], "style"),
}
__all__ = [
    "COLOURS",
    "STYLE",
    "Chart",
    "dots",
    "format_claims",
    "get_model_palette",
    "pivot_shares",
    "pivot_top_answers",
    "pivot_traits",
    "plot_heatmap",
    "plot_tradeoffs",
    "plot_world_map",
    "select_top_answers",
    "select_top_countries",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'vlm_culture.figures' has no attribute '{name}'")
    return getattr(import_module(f"vlm_culture.figures.{_LAZY_MODULES[name]}"), name)
