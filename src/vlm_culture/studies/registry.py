"""Discovers the studies: the packages beside this module, and other distributions' entry points."""

import pkgutil
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.studies.study import Study

ENTRY_POINT_GROUP = "vlm_culture.studies"


def list_builtin_study_names() -> list[str]:
    """Return the names of the built-in studies, without importing them. Each is its package's name."""
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg]


@cache
def import_studies(*study_names: str) -> dict[str, Study]:
    """Import studies.

    Parameters
    ----------
    *study_names
        The built-in studies to import. By default, every built-in study and every plugin.

    Returns
    -------
    dict
        Each study by name, in the order of ``Study.position``.
    """
    builtin_names = list_builtin_study_names()
    for name in study_names:
        if name not in builtin_names:
            raise StudyError(f"study_names: there is no built-in study '{name}'. {suggest_name(name, builtin_names)}")
    definitions = [import_module(f"{__package__}.{name}").STUDY for name in study_names or builtin_names]
    if not study_names:
        definitions += [entry_point.load() for entry_point in entry_points(group=ENTRY_POINT_GROUP)]
    names = [study.name for study in definitions]
    if len(set(names)) < len(names):
        raise StudyError(f"Study names must be unique; the installed studies are: {', '.join(names)}.")
    return {study.name: study for study in sorted(definitions, key=lambda study: (study.position, study.name))}
