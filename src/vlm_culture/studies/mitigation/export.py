"""Writes a fitted mitigation to a file, for use outside this package."""

import io
import zipfile
from pathlib import Path

import numpy as np

from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.measuring import scoring
from vlm_culture.measuring.mitigation import get_eraser, load_fitting_images
from vlm_culture.settings import expand_user
from vlm_culture.store import write_file_atomically
from vlm_culture.studies.mitigation.tables import create_variants
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.study_file import PathLike


def export_mitigation(audit: StudyRunner, name: str, out: PathLike) -> Path:
    """Save a fitted mitigation as an ``.npz`` file with the arrays ``matrix``, ``offset`` and ``side``.

    For unit vectors x of that side ('images' or 'prompts'), the mitigated embedding is x @ matrix + offset, normalized.

    Parameters
    ----------
    audit
        The study.
    name
        A mitigated model of the study, or 'ENCODER + METHOD'.
    out
        The file to write. Only an earlier export is overwritten.

    Returns
    -------
    Path
        The written file.
    """
    path, execution = expand_user(Path(out)), audit.execution
    if path.suffix != ".npz":
        raise StudyError(f"'out' must end in .npz; got '{path.name}'.")
    if path.exists() and not _is_exported_map(path):
        raise StudyError(f"{path} exists and is not an exported map. Choose another --out, or remove that file.")
    candidates = [*(audit.get_if_available(create_variants) or []), *execution.encoders]
    models = {model.name: model for model in candidates if model.entry.mitigation}
    if name not in models:
        raise StudyError(f"Unknown mitigated model '{name}'. {suggest_name(name, models)}")
    model = models[name]
    images = load_fitting_images(execution, model)
    job = (
        scoring.create_image_job(execution, model, images)
        if images
        else scoring.create_prompt_job(execution, model, [])
    )
    execution.run_jobs([job])
    side = "images" if images else "prompts"
    eraser = get_eraser(execution, model, side)
    assert eraser is not None
    matrix, offset = (array.astype(np.float32) for array in eraser.to_affine())
    np.savez(buffer := io.BytesIO(), matrix=matrix, offset=offset, side=side)
    try:
        write_file_atomically(path, buffer.getvalue())
    except OSError as error:
        raise StudyError(f"Cannot write {path}: {error.strerror}.") from error
    return path


def _is_exported_map(path: Path) -> bool:
    """Whether ``path`` is an archive with exactly the arrays that ``export_mitigation`` writes."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return sorted(archive.namelist()) == ["matrix.npy", "offset.npy", "side.npy"]
