"""A dataset's settings in a study file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl

from pydantic import field_validator, model_validator

from vlm_culture.datasets.filtering import find_query_columns
from vlm_culture.errors import suggest_name
from vlm_culture.settings import CaseInsensitive, Count, Settings, Word, Words
from vlm_culture.tabular import normalize_column_name

DatasetSource = Literal[
    "fairface",
    "social-counterfactuals",
    "social-counterfactuals-examples",
    "cultural-counterfactuals",
    "composites",
    "scenes",
    "backgrounds",
    "objects",
    "pairs",
    "places",
    "world",
    "folder",
]
_REGISTERED_SPLITS = ("train", "validation")
# A single slash is accepted, since Path collapses the two of hf://.
_HUB_URL = re.compile(r"hf://?datasets/(?P<hub>[^@?]+?)/?(@(?P<revision>[^?]+))?(\?(?P<options>.*))?")


class Dataset(Settings):
    """A source of labelled images: a registered ``source``, local ``images``, or a repository on the ``hub``.

    ``columns`` maps standard column names to the dataset's. ``folder`` is the base directory of relative paths.

    >>> dataset = Dataset(images="hf://datasets/owner/name?split=test")
    >>> dataset.hub, dataset.split
    ('owner/name', 'test')
    """

    source: Annotated[DatasetSource, CaseInsensitive] = "folder"
    name: str = ""
    images: str | None = None
    labels: str | None = None
    hub: str | None = None
    revision: str | None = None
    config: str | None = None
    split: Annotated[str, CaseInsensitive] | None = None
    columns: dict[Word, Word] = {}
    only_groups: Words | None = None
    where: str | None = None
    sample: Count | None = None  # overridden by the study's sample and by --sample
    folder: Path = Path()

    @property
    def label(self) -> str:
        if self.source == "folder":
            return self.name or self.hub or "own-images"
        return self.name or self.source.removesuffix("-examples")

    @property
    def split_or_default(self) -> str:
        return self.split or "validation"

    @model_validator(mode="before")
    @classmethod
    def _parse_hub_url(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        match = _HUB_URL.fullmatch(str(values.get("images")).strip().replace("\\", "/"))
        if not match:
            return values
        settings = values | {"images": None, "hub": match["hub"]}
        if match["revision"]:
            settings["revision"] = match["revision"]
        for name, value in parse_qsl(match["options"] or "", keep_blank_values=True):
            if name not in ("config", "split"):
                raise ValueError(f"a Hub URL takes ?config=NAME&split=NAME, not '{name}'")
            settings[name] = value
        return settings

    @field_validator("where")
    @classmethod
    def _check_filter_syntax(cls, query: str | None) -> str | None:
        if query is not None:
            find_query_columns(query)
        return query

    @field_validator("columns")
    @classmethod
    def _normalize_column_mapping(cls, columns: dict[str, str]) -> dict[str, str]:
        mapping = {normalize_column_name(target): source for target, source in columns.items()}
        if "image" in mapping and "file" not in mapping:
            mapping["file"] = mapping.pop("image")
        if len(mapping) < len(columns):
            raise ValueError("two keys of 'columns' name the same column")
        return mapping

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        is_registered = self.source != "folder"
        if [is_registered, bool(self.images), bool(self.hub)].count(True) != 1:
            raise ValueError("set exactly one of 'images', 'hub' and 'source'")
        if is_registered and self.split_or_default not in _REGISTERED_SPLITS:
            hint = suggest_name(self.split_or_default, _REGISTERED_SPLITS)
            raise ValueError(f"unknown split '{self.split_or_default[:80]}'. {hint}")
        if is_registered and (self.columns or self.config):
            raise ValueError("'columns' and 'config' cannot be set with 'source', which has a fixed layout")
        if self.revision and not self.hub:
            raise ValueError("'revision' requires 'hub'")
        if self.hub and self.labels:
            raise ValueError("'labels' cannot be set with 'hub': a Hub dataset contains its labels")
        if self.hub and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.hub):
            raise ValueError("'hub' must be a repository id, as owner/name")
        return self
