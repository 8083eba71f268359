"""A study file's settings for a model, and the model's published name."""

import re
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from vlm_culture import limits
from vlm_culture.datasets.settings import Dataset
from vlm_culture.models import local
from vlm_culture.probe import Column, Templates
from vlm_culture.settings import CaseInsensitive, Count, Settings, parse_list, validate_placeholders
from vlm_culture.templates import ARTICLE_SLOTS

OPEN_CLIP_PREFIX = "open_clip:"

_MethodName = Literal["prompt-projection", "mean-projection", "leace"]
Method = Annotated[_MethodName, CaseInsensitive]
PROMPT_PROJECTION, MEAN_PROJECTION, LEACE = METHODS = get_args(_MethodName)


class Sampling(Settings):
    """Decoding parameters. A ``temperature`` of 0 is greedy, and a ``top_k`` of 0 disables top-k filtering."""

    temperature: float = Field(ge=0)
    top_k: int = Field(ge=0)
    top_p: float = Field(gt=0, le=1)
    max_new_tokens: int = Field(ge=1, le=limits.MAX_NEW_TOKENS)


class MitigationFitting(Settings):
    """Training data for a linear map that removes the groups of each column in ``by`` from an encoder's embeddings.

    The prompt projection is fitted on the templates in ``wordings``, filled with the group names. The other methods
    are fitted on a fraction ``share`` of the images in ``dataset``, which are then excluded from the results.
    """

    by: Annotated[list[Column], BeforeValidator(parse_list), Field(min_length=1)] = ["race", "gender"]
    dataset: Dataset = Dataset(source="fairface")
    share: float = Field(0.5, gt=0, le=1)
    wordings: Templates = ["A photo of {a} {answer} person.", "A portrait of {a} {answer} person."]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for comparison in self.by for column in comparison.split("+")))

    @model_validator(mode="after")
    def _validate_templates(self) -> Self:
        for template in self.wordings:
            validate_placeholders(template, ["answer"], ARTICLE_SLOTS)
        return self


class Mitigation(MitigationFitting):
    method: Method

    @property
    def target_kind(self) -> str:
        """The kind of embeddings that the map is applied to."""
        return "prompts" if self.method == PROMPT_PROJECTION else "images"

    @model_validator(mode="before")
    @classmethod
    def _expand_method_name(cls, value: Any) -> Any:
        return {"method": value} if isinstance(value, str) else value


class Model(Settings):
    """A model entry: an encoder or a generator. Its relative paths are resolved against ``folder``."""

    source: str
    name: str = ""
    kind: Annotated[Literal["encoder", "generator"], CaseInsensitive] | None = None
    architecture: str | None = None
    adapter: str | None = None
    mitigation: Mitigation | None = None
    baseline: str | None = None
    revision: str | None = None
    precision: Annotated[Literal["float32", "bfloat16", "float16"], CaseInsensitive] = "float32"
    preprocessing: dict[str, Any] = {}
    chat_template: dict[str, Any] = {}
    system_message: str | None = None
    gpus: Count = 1
    served_as: str | None = None
    api: Annotated[Literal["chat", "responses", "ollama"], CaseInsensitive] = "chat"
    api_key_env: str | None = None
    request: dict[str, Any] = {}
    concurrency: Count = 8
    batch_size: Count | None = None
    family: str | None = None
    billions: float | None = None
    get_it_from: str | None = None
    folder: Path = Path()

    @property
    def is_server(self) -> bool:
        return self.source.startswith(("http://", "https://"))

    @property
    def components(self) -> dict[str, str]:
        """The ``source``, ``architecture`` and ``adapter`` settings that are not empty."""
        names = {"source": self.source, "architecture": self.architecture, "adapter": self.adapter}
        return {component: name for component, name in names.items() if name}

    @property
    def config_component(self) -> str:
        """The component that supplies the network's configuration."""
        return "architecture" if self.architecture else "source"

    @property
    def label(self) -> str:
        """The name in tables and figures. It is never a path or a URL."""
        if self.name:
            return self.name
        if self.served_as:
            base_name = get_public_name(self.served_as)
        elif self.architecture or local.find_path(self.source, self.folder):
            base_name = get_base_name(self.source)
        else:
            base_name = get_public_name(self.source)
        return " + ".join([base_name, *self.modifier_names])

    @property
    def modifier_names(self) -> list[str]:
        """The names of the adapter and the mitigation."""
        names = [get_base_name(self.adapter)] if self.adapter else []
        return [*names, self.mitigation.method] if self.mitigation else names

    @model_validator(mode="after")
    def _validate_server(self) -> Self:
        if self.is_server and ((url := urlsplit(self.source)).username or url.query):
            raise ValueError(
                "a server URL must not contain credentials or a query. Set 'api_key_env' to the key's variable"
            )
        if self.is_server and not self.served_as:
            raise ValueError("a server needs 'served_as' in a study file: the model's name on that server")
        return self


def is_path(text: str) -> bool:
    """Return whether ``text`` is syntactically a path or a URL. ``a/b`` is not, since it may be a Hub id."""
    has_root = text.startswith((".", "/", "~")) or re.match(r"[A-Za-z]:/|[\w.-]+:\d+/", text) is not None
    has_path_suffix = text.endswith(("/", ".gguf", *local.CHECKPOINT_SUFFIXES))
    return has_root or has_path_suffix or "\\" in text or text.count("/") > 1


def get_public_name(text: str) -> str:
    """Return the model name ``text`` without any directory or host.

    >>> get_public_name("allenai/Molmo-7B-D-0924"), get_public_name("/scratch/ada/molmo-tuned/")
    ('allenai/Molmo-7B-D-0924', 'molmo-tuned')
    """
    return get_base_name(text) if is_path(text) else text


def get_base_name(path: str) -> str:
    """Return the last segment of a path or a URL, or 'model' if it has none."""
    segments = _split_path(path)
    return segments[-1] if segments else "model"


def _split_path(path: str) -> list[str]:
    """Return the segments of a POSIX path, a Windows path or a URL, without the host, drive or home directory."""
    path = re.sub(r"^\w+://[^/]*([^?#]*).*", r"\1", path)
    path = re.sub(r"^(~[^/\\]*|[A-Za-z]:)", "", path)
    return [segment for segment in re.split(r"[/\\]", path) if segment not in ("", ".", "..")]


def disambiguate_names(entries: list[Model]) -> list[Model]:
    """Give distinct names to unnamed entries with equal labels.

    Parameters
    ----------
    entries : list of Model
        The models of one study.

    Returns
    -------
    list of Model
        The entries in the same order. A ``baseline`` that is another entry's source is replaced with its label.

    Examples
    --------
    >>> [entry.label for entry in disambiguate_names([Model(source="run1/best.pt"), Model(source="run2/best.pt")])]
    ['best.pt (run1)', 'best.pt (run2)']
    """
    named_entries = list(entries)
    for label in {entry.label for entry in entries}:
        indices = [index for index, entry in enumerate(entries) if entry.label == label and not entry.name]
        suffixes = _choose_name_suffixes([entries[index] for index in indices])
        for index, suffix in zip(indices, suffixes, strict=True):
            if suffix:
                named_entries[index] = entries[index].model_copy(update={"name": f"{label} ({suffix})"})
    return [_resolve_baseline_name(entry, named_entries) for entry in named_entries]


def _choose_name_suffixes(entries: list[Model]) -> list[str]:
    """Return the names of the nearest parent directories that distinguish ``entries``, or else numbers."""
    sources = [entry.served_as or entry.source for entry in entries]
    adapters = [entry.adapter or "" for entry in entries]
    if len(entries) < 2 or len(set(zip(sources, adapters, strict=True))) < len(entries):
        return [""] * len(entries)  # the user must name a model that is listed twice
    for paths in (sources, adapters):
        parent_names = [reversed(_split_path(path)[:-1]) for path in paths]
        for directory_names in zip_longest(*parent_names, fillvalue=""):
            if len(set(directory_names)) == len(entries):
                return list(directory_names)
    return [str(index + 1) for index in range(len(entries))]


def _resolve_baseline_name(entry: Model, entries: list[Model]) -> Model:
    if not entry.baseline or entry.baseline in {other.label for other in entries}:
        return entry
    matches = []
    for other in entries:
        source = other.served_as or other.source
        if not other.modifier_names and other is not entry and entry.baseline in (source, get_base_name(source)):
            matches.append(other)
    return entry.model_copy(update={"baseline": matches[0].label}) if len(matches) == 1 else entry


def needs_architecture(source: str, base_directory: Path) -> bool:
    """Return whether ``--architecture`` applies to a model.

    Parameters
    ----------
    source : str
        The model's ``source`` setting.
    base_directory : Path
        The directory that a relative ``source`` is resolved against.

    Returns
    -------
    bool
        True for a checkpoint file, a Trainer's output directory, or a directory with no configuration or tokenizer.
    """
    path = local.find_path(source, base_directory)
    if path is None:  # a copied store may have its results
        is_trainer_name = re.fullmatch(r"checkpoint-\d+", get_base_name(source)) is not None
        return is_trainer_name or source.endswith(local.CHECKPOINT_SUFFIXES)
    if path.is_file() or (path / "trainer_state.json").exists() or (path / "training_args.bin").exists():
        return True
    directory = local.find_network_directory(path)
    if (directory / "open_clip_config.json").exists():
        return False
    return not ((directory / "config.json").exists() and local.has_vocabulary(directory))
