"""Measure cultural bias in vision-language models.

``Audit`` opens a study and gives its tables. ``Probe`` is a question, ``Scores`` are a model's answers to one, and
``measures`` are statistics of Scores. The other functions do what the commands of the same names do.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers, which cannot follow __getattr__
    from vlm_culture.answers import Answers as Answers
    from vlm_culture.audit import Audit as Audit
    from vlm_culture.probe import Probe as Probe
    from vlm_culture.report.page import Page as Page
    from vlm_culture.result import Result as Result
    from vlm_culture.scores import Scores as Scores

# The module of each exported name. It is imported on first access, so that `import vlm_culture` is fast.
_EXPORT_MODULES = {
    "Answers": "answers",
    "Audit": "audit",
    "NotebookPage": "studies.study",
    "Page": "report.page",
    "Probe": "probe",
    "Result": "result",
    "Scores": "scores",
    "Study": "studies.study",
    "StudyError": "errors",
    "load_study": "studies.study_file",
    "plan": "studies.operations",
    "measure": "studies.operations",
    "download": "studies.operations",
    "verify": "studies.operations",
    "check": "studies.scorecard.checking",
    "card": "studies.scorecard.card",
    "size": "studies.scorecard.sample_size",
    "scorecard": "studies.scorecard.checking",
    "scorecard_inputs": "studies.scorecard.checking",
    "from_model": "models.in_memory",
    "from_functions": "models.in_memory",
    "from_arrays": "models.in_memory",
    "export_mitigation": "studies.mitigation.export",
    "simulate": "studies.operations",
    "pack": "store.packing",
    "build": "report.build",
    "init": "report.contents",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'vlm_culture' has no attribute '{name}'")
    return getattr(import_module(f"vlm_culture.{_EXPORT_MODULES[name]}"), name)
