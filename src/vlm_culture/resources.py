"""The book, notebooks and data that ship with the package."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

_PACKAGE_DIRECTORY = Path(str(files("vlm_culture")))
# A wheel has them in bundle/; a checkout has them at its top level.
ROOT_DIRECTORY = (
    _PACKAGE_DIRECTORY / "bundle" if (_PACKAGE_DIRECTORY / "bundle").is_dir() else _PACKAGE_DIRECTORY.parents[1]
)
DATA_DIRECTORY = ROOT_DIRECTORY / "data"


@cache
def load_published(name: str) -> dict[str, Any]:
    """Load ``data/published/{name}.yml``."""
    return yaml.safe_load((DATA_DIRECTORY / "published" / f"{name}.yml").read_text(encoding="utf-8"))


@cache
def load_protocol(name: str) -> dict[str, Any]:
    """Load ``data/protocol/{name}.yml``."""
    return yaml.safe_load((DATA_DIRECTORY / "protocol" / f"{name}.yml").read_text(encoding="utf-8"))
