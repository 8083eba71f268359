"""Selects the baseline that each model is compared with."""

from collections.abc import Mapping, Sequence

from vlm_culture.models.resolution import ResolvedModel


def get_declared_baselines(models: Sequence[ResolvedModel]) -> dict[str, str | None]:
    """Map each model's name to that of its ``baseline`` setting, or to None if that is not among ``models``."""
    names: dict[str | None, str] = {model.entry.label: model.name for model in models}
    return {model.name: names.get(model.entry.baseline) for model in models}


def select_baselines(declared: Mapping[str, str | None], *, default_to_first: bool = True) -> dict[str, str]:
    """Return the name of the baseline of each model that has one.

    Parameters
    ----------
    declared
        Each model's name, in the study's order, with its declared baseline. One that is no other key is ignored.
    default_to_first
        Whether the first model is the baseline of all others when no model declares one.

    >>> select_baselines({"a": None, "b": None, "c": "b"}), select_baselines({"a": None, "b": "absent", "c": None})
    ({'c': 'b'}, {'b': 'a', 'c': 'a'})
    """
    names = list(declared)
    pairs = {name: baseline for name, baseline in declared.items() if baseline and baseline in {*names} - {name}}
    return dict.fromkeys(names[1:], names[0]) if default_to_first and names and not pairs else pairs
