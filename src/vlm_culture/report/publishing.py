"""Moves a finished build into the output directory, without touching any file that a build did not write."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vlm_culture.errors import StudyError
from vlm_culture.store import compute_hash, write_file_atomically

_MANIFEST_FILE = ".vlm-culture-files.json"  # the hashes of generated files. A file with another hash is the user's
_LOCK_FILE = ".vlm-culture.lock"
_BUILD_DIRECTORY_PREFIX = ".building-"


@contextmanager
def create_temporary_directory(output_directory: Path) -> Iterator[Path]:
    """Lock ``output_directory``, and yield a temporary directory inside it.

    The lock is released when its process ends, so any other such directory is a killed build's, and is deleted.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(output_directory / _LOCK_FILE, blocking=False).acquire()
    except Timeout:
        message = f"Another build is writing to {output_directory}. Wait for it, or choose another --out."
        raise StudyError(message) from None
    with lock:
        for orphaned_directory in output_directory.glob(f"{_BUILD_DIRECTORY_PREFIX}*"):
            shutil.rmtree(orphaned_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_BUILD_DIRECTORY_PREFIX, dir=output_directory) as temporary_directory:
            yield Path(temporary_directory)


def read_manifest(output_directory: Path) -> dict[str, list[str]]:
    """Return the accepted hashes of each generated file, by its relative path."""
    path = output_directory / _MANIFEST_FILE
    return json.loads(path.read_bytes()) if path.is_file() else {}


def check_conflicts(output_directory: Path, names: Iterable[str]) -> None:
    """Raise StudyError if writing the files ``names`` would overwrite one of the user's."""
    if any(path.is_file() for path in (output_directory, *output_directory.parents)):
        raise StudyError(f"{output_directory}, or one of its parents, is a file. Choose another --out.")
    manifest = read_manifest(output_directory)
    conflicts = sorted(name for name in set(names) if _has_conflict(output_directory, name, manifest))
    if conflicts:
        raise StudyError(
            f"The build would overwrite {len(conflicts)} file(s) that it did not write or that you have edited, such "
            f"as {output_directory / conflicts[0]}. Move them, or choose another --out. Nothing was changed."
        )


def publish_files(finished_directory: Path, output_directory: Path) -> None:
    """Move the files of ``finished_directory`` into ``output_directory``, and delete the last build's stale files."""
    files = [path for path in finished_directory.rglob("*") if path.is_file()]
    manifest = {path.relative_to(finished_directory).as_posix(): [compute_hash(path.read_bytes())] for path in files}
    check_conflicts(output_directory, manifest)
    previous_manifest = read_manifest(output_directory)
    stale_names = [
        name
        for name in previous_manifest.keys() - manifest.keys()
        if _is_generated(output_directory, name, previous_manifest)
    ]
    # Until all files have moved, both builds' hashes are accepted, so that a killed build causes no conflict.
    merged = {name: previous_manifest.get(name, []) + manifest.get(name, []) for name in previous_manifest | manifest}
    write_file_atomically(output_directory / _MANIFEST_FILE, json.dumps(merged).encode())
    for name in manifest:
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (finished_directory / name).replace(output_directory / name)
    for name in stale_names:
        (output_directory / name).unlink()
    write_file_atomically(output_directory / _MANIFEST_FILE, json.dumps(manifest).encode())


def _is_generated(output_directory: Path, name: str, manifest: dict[str, list[str]]) -> bool:
    path = output_directory / name
    is_inside = output_directory.resolve() in path.resolve().parents and not path.is_symlink()
    return is_inside and path.is_file() and compute_hash(path.read_bytes()) in manifest.get(name, [])


def _has_conflict(output_directory: Path, name: str, manifest: dict[str, list[str]]) -> bool:
    if any((output_directory / parent).is_file() for parent in Path(name).parents):
        return True
    path = output_directory / name
    return path.exists(follow_symlinks=False) and not _is_generated(output_directory, name, manifest)
