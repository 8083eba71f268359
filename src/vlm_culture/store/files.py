"""Content hashes and atomic file writes."""

import hashlib
import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa


def compute_hash(value: Any) -> str:
    """Compute a 128-bit content hash.

    Parameters
    ----------
    value : bytes, or any JSON-serialisable value

    Returns
    -------
    str
        The first 32 hexadecimal digits of the SHA-256 hash.
    """
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:32]


def compute_stat_hash(paths: Sequence[Path]) -> str:
    """Hash the files' paths, sizes, inodes and timestamps, without reading their content.

    Parameters
    ----------
    paths : sequence of Path

    Returns
    -------
    str
        A hash that changes whenever one of the files is written.
    """
    signatures = []
    for path in paths:
        status = path.stat()
        signatures.append((str(path), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    return compute_hash(signatures)


def write_file_atomically(path: Path, data: bytes | pa.Buffer) -> None:
    """Write a file through a temporary one, so that no reader sees partial content.

    Parameters
    ----------
    path : Path
        Its parent directories are created if necessary.
    data : bytes or pyarrow.Buffer
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
