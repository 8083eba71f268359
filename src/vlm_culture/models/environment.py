"""Detect the installed model libraries and the available devices, without importing torch."""

import os
import platform
import subprocess
from importlib.util import find_spec

from vlm_culture.errors import StudyError, suggest_name

DEVICE_VARIABLE = "VLM_CULTURE_DEVICE"
_DEVICE_TYPES = ("cpu", "cuda", "mps")


def has_torch() -> bool:
    """Return whether the ``models`` extra is installed."""
    return all(map(find_spec, ("torch", "transformers", "open_clip")))


def require_torch(model_name: str) -> None:
    """Raise StudyError, with ``model_name`` in its message, unless the ``models`` extra is installed."""
    if not has_torch():
        raise StudyError(
            f"Measuring with {model_name} needs the 'models' extra: run `pip install \".[models]\"` in your clone."
        )


def get_requested_device() -> str | None:
    """Return the device type in ``VLM_CULTURE_DEVICE``, or None if the variable is empty."""
    device_type = os.environ.get(DEVICE_VARIABLE, "").strip().lower()
    if device_type and device_type not in _DEVICE_TYPES:
        suggestion = suggest_name(device_type, _DEVICE_TYPES)
        raise StudyError(f"{DEVICE_VARIABLE} is set to the unknown device '{device_type}'. {suggestion}")
    return device_type or None


def has_nvidia_gpu() -> bool:
    """Return whether the driver lists a GPU that is visible to this process, even if the driver is broken."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # SLURM sets the last value
        return False
    try:
        output = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=30).stdout
    except FileNotFoundError:
        return False
    except subprocess.TimeoutExpired:  # a faulty GPU can hang the driver
        return True
    return b"GPU 0:" in output or b"version mismatch" in output


def has_apple_gpu() -> bool:
    return platform.system() == "Darwin" and platform.machine() == "arm64"
