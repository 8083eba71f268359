"""Load and validate a model's weights, adapter, tokenizer and preprocessing. No code in its files is executed."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from vlm_culture.errors import StudyError, suggest_name, summarize_error
from vlm_culture.models.local import create_missing_tokenizer_error
from vlm_culture.models.resolution import ResolvedModel

StateDict = dict[str, torch.Tensor]

_WEIGHT_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
# Constants that some checkpoints list among the weights: OpenAI's sizes, and older transformers' positions.
_CONSTANT_NAMES = ("input_resolution", "context_length", "vocab_size", "position_ids")


def load_pretrained_network(model_class: Any, model: ResolvedModel, **options: Any) -> Any:
    """Load a transformers network with its checkpoint and adapter. Missing or unexpected weights raise StudyError."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config_directory, source_path = model.get_config_directory(), model.get_local_path("source")
    is_trainer_directory = model.entry.architecture and (source_path / "config.json").exists()
    network, loading_info = model_class.from_pretrained(
        source_path if is_trainer_directory else config_directory,
        output_loading_info=True,
        trust_remote_code=False,
        **options,
    )
    if model.local_components:
        _copy_mapped_tensors(network)
    if model.entry.architecture and not is_trainer_directory:
        load_weights(network, read_checkpoint(source_path), model.name)
    elif missing_keys := sorted(loading_info["missing_keys"]):
        raise StudyError(
            f"'{model.name}' is missing {len(missing_keys)} weights, such as {missing_keys[0]}: they would be random."
        )
    elif unexpected_keys := _drop_constants(loading_info["unexpected_keys"]):
        raise StudyError(
            f"'{model.name}' has {len(unexpected_keys)} weights that {type(network).__name__} does not use, such as "
            f"{unexpected_keys[0]}, so another model would be measured. Save it without them, or measure an encoder "
            "with custom layers through from_functions."
        )
    if is_trainer_directory:
        expected_type = read_config(config_directory).model_type
        if network.config.model_type != expected_type:
            raise StudyError(
                f"'{model.name}' is a {network.config.model_type} model, and its architecture is {expected_type}. "
                "Set 'architecture' to the Hub id or directory of its base model."
            )
    return merge_adapter(network, model)


def read_config(directory: Path) -> Any:
    return transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)


def load_processor(processor_class: Any, model: ResolvedModel, **options: Any) -> Any:
    """Load a transformers tokenizer, image processor or combined processor."""
    return processor_class.from_pretrained(model.get_config_directory(), trust_remote_code=False, **options)


def merge_adapter(network: Any, model: ResolvedModel) -> Any:
    """Return ``network`` with the entry's PEFT adapter, if any, merged into its weights."""
    if not model.entry.adapter:
        return network
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")  # such an adapter would have no effect
        return PeftModel.from_pretrained(network, str(model.get_local_path("adapter"))).merge_and_unload()


def override_preprocessing(image_processor: Any, model: ResolvedModel) -> Any:
    """Return a copy of a transformers ``image_processor`` with the entry's ``preprocessing`` settings."""
    settings = image_processor.to_dict()
    validate_preprocessing(model, [*image_processor.valid_kwargs.__annotations__, *settings])
    return type(image_processor).from_dict(settings | model.entry.preprocessing)


def validate_preprocessing(model: ResolvedModel, valid_names: Sequence[str]) -> None:
    """Raise StudyError for a ``preprocessing`` key outside ``valid_names``, which the libraries would ignore."""
    for name in model.entry.preprocessing:
        if name not in valid_names:
            raise StudyError(f"'{model.name}' has no preprocessing setting '{name}'. {suggest_name(name, valid_names)}")


def require_vocabulary(tokenizer: Any, model_name: str) -> None:
    """Raise StudyError if ``tokenizer`` has only special tokens, which transformers builds when files are missing."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise create_missing_tokenizer_error(model_name)


def read_checkpoint(path: Path) -> StateDict:
    """Return the weights in a file or a Trainer's directory, without training wrappers and key prefixes."""
    if path.is_dir():
        path = _find_weight_file(path)
    checkpoint = load_file(path) if path.suffix == ".safetensors" else _unpickle_checkpoint(path)
    if not isinstance(checkpoint, dict):
        raise StudyError(f"{path} contains no named weights. Save the model's state_dict().")
    for key in _WRAPPER_KEYS:
        if isinstance(checkpoint.get(key), dict):
            checkpoint = checkpoint[key]
    return _strip_prefixes({name: value for name, value in checkpoint.items() if torch.is_tensor(value)})


def load_weights(network: torch.nn.Module, weights: StateDict, model_name: str) -> None:
    """Replace every weight of ``network``. Missing or unexpected keys raise StudyError."""
    result = network.load_state_dict(weights, strict=False)
    missing_keys, unexpected_keys = result.missing_keys, _drop_constants(result.unexpected_keys)
    if missing_keys or unexpected_keys:
        raise StudyError(
            f"'{model_name}' does not match its architecture: {len(missing_keys)} weights are missing and "
            f"{len(unexpected_keys)} are unexpected, such as {[*unexpected_keys, *missing_keys][0]}. "
            "Set 'architecture' to the one that it was trained with."
        )


def _copy_mapped_tensors(network: torch.nn.Module) -> None:
    """CPU weights are memory-mapped, and would change if training overwrote their file."""
    for tensor in [*network.parameters(), *network.buffers()]:
        if tensor.device.type == "cpu":
            tensor.data = tensor.data.clone()


def _drop_constants(names: Iterable[str]) -> list[str]:
    """Return the ``names`` of a checkpoint's entries that are learned weights, sorted."""
    return sorted(name for name in names if name.split(".")[-1] not in _CONSTANT_NAMES)


def _find_weight_file(directory: Path) -> Path:
    for name in _WEIGHT_FILE_NAMES:
        if (directory / name).exists():
            return directory / name
    raise StudyError(f"{directory} has no {' or '.join(_WEIGHT_FILE_NAMES)}. Set 'source' to the checkpoint file.")


def _unpickle_checkpoint(path: Path) -> Any:
    if _is_torchscript(path):
        raise StudyError(
            f"{path} is a TorchScript program, which is never run. For OpenAI's weights use a source such as "
            "open_clip:ViT-B-32/openai. If you trust the file, save only its weights under torch 2.14 or earlier: "
            "torch.save(torch.jit.load(FILE).state_dict(), 'weights.pt')."
        )
    try:
        with torch.serialization.safe_globals(_list_safe_globals()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, RuntimeError, OSError) as error:
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            raise StudyError(
                f"{path} contains pickled code ({match[1]}), which is never run. Save only its weights."
            ) from None
        if not _has_zip_header(path):
            raise StudyError(
                f"{path} is corrupt, or has the format from before torch 1.6, which this torch cannot read safely. "
                "If you trust it, load it with weights_only=False and save it again with torch.save."
            ) from None
        raise StudyError(
            f"{path} is truncated, or is not a checkpoint that can be read safely. Copy it again, or save only its "
            f"weights with torch.save. ({summarize_error(error)[:80]})"
        ) from None


def _has_zip_header(path: Path) -> bool:
    """``zipfile.is_zipfile`` reads the end of the file, so it returns False for a truncated archive."""
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _list_safe_globals() -> list[Any]:
    """Return what may be unpickled besides tensors: training arguments, and NumPy's numeric scalars and arrays."""
    safe_globals: list[Any] = [argparse.Namespace, np.dtype, np.ndarray]
    safe_globals += [type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]]
    for example in (np.float64(0), np.zeros(1)):
        constructor: Any = example.__reduce__()[0]
        for module_name in ("numpy.core", "numpy._core"):  # as pickled by NumPy 1 and NumPy 2
            safe_globals.append((constructor, f"{module_name}.multiarray.{constructor.__name__}"))
    return safe_globals


def _strip_prefixes(weights: StateDict) -> StateDict:
    """Remove the key prefixes of torch.compile, data parallelism and Lightning, nested in any order."""
    names = [name.replace("_orig_mod.", "") for name in weights]
    while True:
        names = [name.removeprefix("module.") for name in names]
        # Some of a generator's own keys start with 'model.' too, but not all of them.
        if not names or not all(name.startswith(("model.", "module.")) for name in names):
            return dict(zip(names, weights.values(), strict=True))
        names = [name.removeprefix("model.") for name in names]
