"""Look up open_clip's architectures and their releases, written ``ViT-B-32/laion2b_s34b_b79k``.

A checkpoint stores neither its activation nor its preprocessing, and loads without error under the wrong ones. Its
release determines both. open_clip takes seconds to import, so it is imported lazily.
"""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.models.settings import OPEN_CLIP_PREFIX, is_path

LACLIP_TIMM = "LaCLIP-ViT-B-16"  # the CC3M, CC12M and RedCaps releases; the LAION-400M ones are plain open_clip
SCRATCH = "scratch"  # the release name for weights trained from random initialization with open_clip's defaults
PREPROCESSING_OPTIONS = ("mean", "std", "interpolation", "resize_mode")


@dataclass(frozen=True)
class ReleaseConfig:
    """The settings that a checkpoint does not store. The defaults are open_clip's."""

    quick_gelu: bool
    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)
    interpolation: str = "bicubic"
    resize_mode: str = "shortest"

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {option: getattr(self, option) for option in PREPROCESSING_OPTIONS}

    @property
    def description(self) -> dict[str, str]:
        return {
            "activation": "QuickGELU" if self.quick_gelu else "GELU",
            "pixel mean": "/".join(f"{value:.2f}" for value in self.mean),
            "pixel std": "/".join(f"{value:.2f}" for value in self.std),
            "interpolation": self.interpolation,
            "resize mode": self.resize_mode,
        }


def split_name(name: str) -> tuple[str, str]:
    """Return the architecture and the release, which may be empty."""
    architecture, _, release = name.removeprefix(OPEN_CLIP_PREFIX).partition("/")
    return architecture, release


def is_open_clip_name(name: str) -> bool:
    """Return whether an ``architecture`` setting that is not a local directory is an open_clip name or a Hub id."""
    if is_path(name):
        return False
    if name.startswith(OPEN_CLIP_PREFIX) or "/" not in name:
        return True
    package = find_spec("open_clip")
    if package is None or package.origin is None:
        return False
    return (Path(package.origin).parent / "model_configs" / f"{split_name(name)[0]}.json").exists()


def get_canonical_name(name: str) -> str:
    """Return the form of ``name`` that store keys use: an architecture alone wherever that builds the same model."""
    architecture, release = split_name(name)
    if name == LACLIP_TIMM:
        return name
    config = get_release_config(name)
    if not release:
        if any(other != config for other in _get_released_configs(architecture).values()):
            raise StudyError(_format_ambiguity_message(architecture))
        return architecture
    import open_clip

    base_name = architecture.removesuffix("-quickgelu")
    for candidate in (architecture, base_name, f"{base_name}-quickgelu"):
        if candidate in open_clip.list_models() and get_release_config(candidate) == config:
            return candidate
    return f"{architecture}/{release}"


def get_release_config(name: str) -> ReleaseConfig:
    """Return a release's settings. An architecture alone has its own activation and any common preprocessing."""
    architecture, release = split_name(name)
    default_config, configs = _get_default_config(architecture), _get_released_configs(architecture)
    if not release:
        options = [config.preprocessing for config in configs.values()]
        if options and all(preprocessing == options[0] for preprocessing in options):
            return ReleaseConfig(default_config.quick_gelu, **options[0])
        return default_config
    configs[SCRATCH] = default_config
    if release not in configs:
        raise StudyError(f"open_clip has no release '{release}' of {architecture}. {suggest_name(release, configs)}")
    return configs[release]


def get_repository(source: str) -> str:
    """Return the Hub repository of ``open_clip:ARCHITECTURE/TAG``."""
    import open_clip

    architecture, release = split_name(source)
    if release not in (configs := _get_released_configs(architecture)):
        raise StudyError(f"open_clip has no tag '{release}' for {architecture}. {suggest_name(release, configs)}")
    if not (repository := open_clip.get_pretrained_cfg(architecture, release).get("hf_hub")):
        raise StudyError(
            f"'{source}' is not on the Hub. Download it, then set 'source' to the file and 'architecture' to its tag."
        )
    return "/".join(repository.split("/")[:2])


def get_text_config(name: str) -> dict[str, Any]:
    """Return the text tower's configuration. Its ``hf_tokenizer_name``, if any, is the tokenizer's repository."""
    return {} if name == LACLIP_TIMM else _get_model_config(split_name(name)[0]).get("text_cfg", {})


def _get_model_config(architecture: str) -> dict[str, Any]:
    import open_clip

    if architecture not in (architectures := open_clip.list_models()):
        raise StudyError(
            f"'{architecture}' is neither a local directory nor an open_clip architecture. "
            f"{suggest_name(architecture, architectures)}"
        )
    return open_clip.get_model_config(architecture)


def _get_default_config(architecture: str) -> ReleaseConfig:
    return ReleaseConfig(quick_gelu=bool(_get_model_config(architecture).get("quick_gelu")))


def _get_released_configs(architecture: str) -> dict[str, ReleaseConfig]:
    import open_clip

    default_config, configs = _get_default_config(architecture), {}
    for release in open_clip.list_pretrained_tags_by_model(architecture):
        settings = open_clip.get_pretrained_cfg(architecture, release)
        preprocessing = {option: settings[option] for option in PREPROCESSING_OPTIONS if option in settings}
        configs[release] = ReleaseConfig(default_config.quick_gelu or bool(settings.get("quick_gelu")), **preprocessing)
    return configs


def _format_ambiguity_message(architecture: str) -> str:
    """Return an error message that lists the releases of ``architecture``, grouped by their settings."""
    configs = _get_released_configs(architecture)
    releases_by_config: dict[ReleaseConfig, list[str]] = {}
    for release, config in {**configs, SCRATCH: _get_default_config(architecture)}.items():
        releases_by_config.setdefault(config, []).append(release)
    descriptions = [config.description for config in releases_by_config]
    differing_fields = [field for field in descriptions[0] if len({values[field] for values in descriptions}) > 1]
    lines = [
        f"A checkpoint of {architecture} loads without error under the wrong {' or '.join(differing_fields)}. Name "
        f"the release that yours came from, as in '{architecture}/{next(iter(configs))}', or "
        f"'{architecture}/{SCRATCH}' if it was trained from random weights with open_clip's defaults:"
    ]
    for description, release_names in zip(descriptions, releases_by_config.values(), strict=True):
        settings = ", ".join(f"{field} {description[field]}" for field in differing_fields)
        lines.append(f"  {settings}: {', '.join(release_names)}")
    return "\n".join(lines)
