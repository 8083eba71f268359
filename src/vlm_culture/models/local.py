"""Inspect a model's local files: which of them are read, and which loader their configuration requires."""

import json
import os
import re
from pathlib import Path
from typing import Any

from vlm_culture.errors import StudyError

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
CONFIG_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
CONFIG_FILE_NAMES = ("config.json", "open_clip_config.json")
CHAT_TEMPLATE_DIRECTORY = "additional_chat_templates"
_VOCABULARY_PATTERNS = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
# Substrings of the class names in a transformers configuration.
_GENERATOR_CLASSES = ("ForConditionalGeneration", "ForCausalLM", "LMHead")
_ENCODER_CLASSES = (
    "CLIP",
    "Clip",
    "Siglip",
    "Align",
    "DualEncoder",
    "Aimv2Model",
    "ForImageTextRetrieval",
    "BlipModel",
)


def find_path(name: str, base_directory: Path) -> Path | None:
    """Return the file or directory ``name``, relative to ``base_directory``, or None if it does not exist."""
    path = base_directory / os.path.expanduser(name)
    return path if os.path.exists(path) else None


def read_json(path: Path, expected_type: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, expected_type):
        raise StudyError(f"{path} is truncated or corrupt. Copy, download or save the model again.")
    return content


def find_network_directory(directory: Path) -> Path:
    """Return the directory with the configuration and weights. sentence-transformers may use a subdirectory."""
    if not (directory / "config.json").exists() and (modules := _read_modules(directory)):
        return directory / modules[0].get("path", "")
    return directory


def list_model_files(path: Path) -> list[Path]:
    """Return every file that loading may read. Other subdirectories, such as earlier checkpoints, are excluded."""
    if path.is_file():
        return [path]
    network_directory = find_network_directory(path)
    directories = {path, network_directory, network_directory / CHAT_TEMPLATE_DIRECTORY}
    files = [file for directory in directories for file in directory.glob("*")]
    return sorted(file for file in files if file.suffix in CHECKPOINT_SUFFIXES + CONFIG_SUFFIXES and file.is_file())


def has_vocabulary(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in _VOCABULARY_PATTERNS)


def detect_directory_loader(path: Path, model_name: str) -> str:
    """Validate a model directory, and return its loader: 'open_clip', 'transformers' or 'generator'."""
    directory = find_network_directory(path)
    config_paths = [directory / name for name in CONFIG_FILE_NAMES if (directory / name).exists()]
    if not config_paths:
        raise StudyError(
            f"{path} has no config.json or open_clip_config.json. For a training run's weights, pass --architecture. "
            "For a PEFT adapter, set 'source' to its base model and 'adapter' to this directory."
        )
    loader = detect_config_loader(config_paths[0], model_name)
    if loader == "transformers" and not has_vocabulary(directory):
        raise create_missing_tokenizer_error(model_name)
    for module in _read_modules(path)[1:]:
        if not module.get("type", "").endswith("Normalize"):
            raise StudyError(
                f"'{model_name}' has an unsupported sentence-transformers module: {module.get('type')}. "
                "To measure the model without it, set 'source' to the directory of the first module."
            )
    return loader


def detect_config_loader(config_path: Path, model_name: str) -> str:
    """Return the loader that a configuration file requires: 'open_clip', 'transformers' or 'generator'."""
    config = read_json(config_path)
    if "model_cfg" in config:
        if re.search(r'trust_remote_code": (?!false)', json.dumps(config)):  # open_clip would honor this option
            raise StudyError(f"'{model_name}' sets trust_remote_code, and remote code is never run.")
        return "open_clip"
    class_names = " ".join(config.get("architectures") or [str(config.get("model_type")).capitalize()])
    if any(substring in class_names for substring in _GENERATOR_CLASSES):
        return "generator"
    if "vision_config" in config and any(substring in class_names for substring in _ENCODER_CLASSES):
        return "transformers"
    raise StudyError(f"'{model_name}' ({class_names}) is neither an image-text encoder nor a generator.")


def create_missing_tokenizer_error(model_name: str) -> StudyError:
    return StudyError(
        f"'{model_name}' has no tokenizer files, so all prompts would have the same tokens. Save the tokenizer with "
        "the weights, or pass --architecture with the Hub id or directory of the base model."
    )


def _read_modules(directory: Path) -> list[dict[str, str]]:
    """Return the modules of a sentence-transformers directory, or an empty list for any other directory."""
    path = directory / "modules.json"
    return read_json(path, list) if path.exists() else []
