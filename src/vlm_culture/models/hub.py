"""Resolve and download models on the Hugging Face Hub. A *pin* is ``owner/name@commit``."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from vlm_culture.errors import StudyError
from vlm_culture.models.local import CHAT_TEMPLATE_DIRECTORY, CONFIG_FILE_NAMES, CONFIG_SUFFIXES
from vlm_culture.store import compute_hash, write_file_atomically

_COMPONENT_CONFIGS = {"adapter": "adapter_config.json", "tokenizer": "tokenizer_config.json"}
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_TIMEOUT_SECONDS = 60


def is_pin(version: str) -> bool:
    return "@" in version


def split_pin(pin: str) -> tuple[str, str]:
    """Return the repository and the commit of ``pin``, which may be preceded by an open_clip tag and a space."""
    repository, commit = pin.split(" ")[-1].split("@")
    return repository, commit


def is_commit(revision: str | None) -> bool:
    """Return whether ``revision`` is a full commit hash. A branch or a tag can move."""
    return re.fullmatch(r"[0-9a-f]{40}", revision or "") is not None


def fetch_current_pin(repository: str, revision: str | None, component: str) -> str:
    """Return the pin that ``revision`` points to on the Hub or, under HF_HUB_OFFLINE, in the cache."""
    cached_commit = download_config(repository, revision, component).parent.name  # also updates the offline cache
    if constants.HF_HUB_OFFLINE or is_commit(revision):
        return f"{repository}@{cached_commit}"
    # If the Hub does not respond, hf_hub_download returns the cache's last commit, and model_info raises.
    return f"{repository}@{huggingface_hub.model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS).sha}"


def download_config(repository: str, revision: str | None, component: str = "source") -> Path:
    """Return the cached path of a repository's configuration file. Its directory is named after the commit."""
    try:
        file_name = _COMPONENT_CONFIGS.get(component, "config.json")
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))
    except errors.EntryNotFoundError:
        if component == "adapter":
            raise
        file_name = "config.json" if component == "tokenizer" else "open_clip_config.json"
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))


def download_pinned_config(pin: str, model_name: str) -> Path:
    """Return the cached path of the configuration file at ``pin``, or raise StudyError about ``model_name``."""
    repository, commit = split_pin(pin)
    with translate_errors(model_name, repository):
        return download_config(repository, commit)


def has_repository(repository: str) -> bool:
    """Return whether the Hub or its cache has ``repository``. A failed request counts as False."""
    try:
        if not _find_cached_config(repository, None):
            huggingface_hub.model_info(repository, timeout=10)
    except Exception:  # huggingface_hub also raises its HTTP library's errors
        return False
    return True


def download_snapshot(pin: str, *, weights: bool) -> Path:
    """Download the configuration files at ``pin``, and optionally the ``weights``. Return the snapshot directory."""
    repository, commit = split_pin(pin)
    if directory := _find_complete_snapshot(repository, commit, weights):
        return directory
    file_names = _list_required_files(repository, commit, weights)
    directory = Path(huggingface_hub.snapshot_download(repository, revision=commit, allow_patterns=file_names))
    write_file_atomically(_get_file_list_path(repository, commit, weights), "\n".join(file_names).encode())
    return directory


def get_download_size(pin: str, *, weights: bool) -> int:
    """Return the number of bytes that ``download_snapshot`` would download."""
    repository, commit = split_pin(pin)
    if _find_complete_snapshot(repository, commit, weights):
        return 0
    file_names = _list_required_files(repository, commit, weights)
    files = [huggingface_hub.hf_hub_download(repository, name, revision=commit, dry_run=True) for name in file_names]
    return sum(file.file_size or 0 for file in files if file.will_download)


@contextmanager
def translate_errors(model_name: str, repository: str) -> Iterator[None]:
    """Convert any failure to access ``repository`` into a StudyError about ``model_name``."""
    try:
        yield
    except Exception as error:  # huggingface_hub also raises its HTTP library's errors
        hint = "Check its spelling, your network, and for a gated model your login. HF_HUB_OFFLINE=1 reads the cache."
        if isinstance(error, errors.GatedRepoError):
            hint = "It is gated: accept its licence on that page, then run `hf auth login` or set HF_TOKEN."
        if constants.HF_HUB_OFFLINE:
            hint = "HF_HUB_OFFLINE is set, and this revision is not cached. Run `vlm-culture download` without it."
        raise StudyError(
            f"The model '{model_name}' is not a local file or directory, and https://huggingface.co/{repository} did "
            f"not serve it ({type(error).__name__}). {hint}"
        ) from error


def _list_required_files(repository: str, commit: str, weights: bool) -> list[str]:
    """Return the names of the configuration files and the weights. safetensors files are preferred."""
    files = huggingface_hub.model_info(repository, revision=commit).siblings or []
    directories = ("", CHAT_TEMPLATE_DIRECTORY)
    file_names = [file.rfilename for file in files if file.rfilename.rpartition("/")[0] in directories]
    suffixes = list(CONFIG_SUFFIXES)
    if weights:
        suffixes.append(".safetensors" if any(name.endswith(".safetensors") for name in file_names) else ".bin")
    return [name for name in file_names if name.endswith(tuple(suffixes))]


def _get_file_list_path(repository: str, commit: str, weights: bool) -> Path:
    """Return the path of the file that lists the contents of a completed download."""
    subdirectory = "models" if weights else "tokenizers"
    return Path(constants.HF_ASSETS_CACHE) / "vlm-culture" / subdirectory / compute_hash([repository, commit])


def _find_complete_snapshot(repository: str, commit: str, weights: bool) -> Path | None:
    config_path = _find_cached_config(repository, commit)
    if config_path is None:
        return None
    directory, file_list_path = config_path.parent, _get_file_list_path(repository, commit, weights)
    if file_list_path.exists():
        is_complete = all((directory / name).exists() for name in file_list_path.read_text().split("\n"))
    elif constants.HF_HUB_OFFLINE:  # another program filled the cache, and the repository's files cannot be listed
        is_complete = not weights or any(file.suffix in _WEIGHT_SUFFIXES for file in directory.iterdir())
    else:
        is_complete = False
    return directory if is_complete else None


def _find_cached_config(repository: str, revision: str | None) -> Path | None:
    for file_name in (*CONFIG_FILE_NAMES, *_COMPONENT_CONFIGS.values()):
        cached_path = huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision)
        if isinstance(cached_path, str):
            return Path(cached_path)
    return None
