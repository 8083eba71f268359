"""Colour-blind-safe colours, assigned so that a model has one colour in every figure and in the explorer."""

from collections.abc import Iterable
from itertools import count

from vlm_culture.figures.tables import shorten_names

# seaborn's "colorblind" palette, ordered so that neighbours differ most.
COLOURS = ["#0173b2", "#d55e00", "#029e73", "#cc78bc", "#de8f05", "#56b4e9", "#ca9161", "#949494", "#fbafe4", "#ece133"]
MARKERS = "osD^vP<X>*"
_DEFAULT_MODEL_INDICES = {"OpenCLIP": 0, "SigLIP": 1, "SigLIP 2": 2, "SmolVLM-256M": 3, "SmolVLM-500M": 4}
_study_model_names: list[str] = []


def register_models(model_names: Iterable[str]) -> None:
    """Set the current study's models, so that their colours do not depend on which of them a figure shows."""
    _study_model_names[:] = model_names


def get_model_indices(model_names: Iterable[str]) -> dict[str, int]:
    """Return each model's index into ``COLOURS`` and ``MARKERS``, before wrapping around.

    The default study's models have fixed indices. The other registered models take the unused indices in the study's
    order, and unregistered names follow.
    """
    names = list(model_names)
    short_names = dict.fromkeys(shorten_names(str(name)) for name in [*_study_model_names, *names])
    indices = {name: index for name, index in _DEFAULT_MODEL_INDICES.items() if name in short_names}
    reserved_indices = set(indices.values())
    unused_indices = (index for index in count() if index not in reserved_indices)
    indices |= {name: next(unused_indices) for name in short_names if name not in indices}
    return {name: indices[shorten_names(str(name))] for name in names}


def get_model_palette(model_names: Iterable[str]) -> dict[str, str]:
    """Return each model's colour, which is the same in every figure of a study's book.

    Parameters
    ----------
    model_names
        Full or short names, in any order and with repeats, such as a table's ``model`` column.

    Returns
    -------
    dict
        A hexadecimal colour under each name as given, for seaborn's ``palette=``.

    Examples
    --------
    >>> get_model_palette(["google/siglip2-base-patch16-224", "SigLIP 2"])
    {'google/siglip2-base-patch16-224': '#029e73', 'SigLIP 2': '#029e73'}
    """
    return {name: COLOURS[index % len(COLOURS)] for name, index in get_model_indices(model_names).items()}
