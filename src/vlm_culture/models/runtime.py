"""What all torch models share: device selection, backend settings and batching."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear
from transformers.utils import logging

from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.models.environment import DEVICE_VARIABLE, get_requested_device, has_apple_gpu, has_nvidia_gpu
from vlm_culture.progress import log

# Freeing a block of this size raises glibc's mmap threshold, so that the pages of smaller blocks are reused.
_MMAP_THRESHOLD_BYTES = 31 << 20
# For a smaller matrix product, converting the tensor layout costs more than oneDNN saves.
_ONEDNN_MIN_WEIGHT_COUNT = 2**16
_ONEDNN_MIN_ROW_COUNT = 32
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",  # CUDA and MPS
    "_ALLOC_FAILED",  # cuBLAS
    "Invalid buffer size",  # MPS
    "DefaultCPUAllocator",
    "bad_alloc",
)


class TorchModel:
    """A network on a device. The fast path is every optimization beyond its library's own forward pass."""

    network: Any
    use_fast_path = False

    def __init__(self, name: str, device: torch.device | None = None) -> None:
        self.name = name
        self.device = device or select_device()
        self.device_name = describe_device(self.device)

    def set_network(self, network: Any) -> None:
        """Move ``network`` to the device in evaluation mode, disable TF32, and enable the fast path."""
        self.network = network.eval().requires_grad_(False)
        if self.device.type != "cpu" and next(network.parameters()).device.type == "cpu":
            self.network = network.to(self.device)
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan per shape, and each decoding step has a new one
        torch.empty(_MMAP_THRESHOLD_BYTES, dtype=torch.uint8)
        self.set_fast_path(True)

    def set_fast_path(self, enabled: bool) -> None:
        self.use_fast_path = enabled
        if self.device.type == "cpu" and is_onednn_preferred():
            set_onednn_enabled(self.network, enabled)


def select_device() -> torch.device:
    """Return the requested device, or else any GPU, or else the CPU. Raise StudyError if torch cannot use the GPU."""
    device_type = get_requested_device() or _detect_device_type()
    if device_type != "cpu":
        try:
            torch.ones(2, device=device_type).sum().item()
        except (AssertionError, RuntimeError) as error:  # a build without CUDA raises AssertionError
            raise StudyError(
                f"torch {torch.__version__} cannot use this machine's GPU ({device_type}): {summarize_error(error)} "
                f"Install a torch build that supports the GPU and its driver, or set {DEVICE_VARIABLE}=cpu."
            ) from None
    return torch.device(device_type)


def _detect_device_type() -> str:
    if torch.cuda.is_available() or has_nvidia_gpu():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() or has_apple_gpu() else "cpu"


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})"


def is_onednn_preferred() -> bool:
    """Return whether the processor is an AMD with AVX-512, on which torch's default BLAS, Intel's MKL, is slow."""
    capabilities = torch.cpu.get_capabilities()
    is_amd_avx512 = "AMD" in capabilities.get("cpu_name", "") and capabilities.get("avx512_f", False)
    return is_amd_avx512 and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def set_onednn_enabled(network: torch.nn.Module, enabled: bool) -> None:
    """Switch the large float32 linear layers of a CPU ``network`` to oneDNN, or back. Only rounding changes."""
    for layer in network.modules():
        if type(layer) is not torch.nn.Linear or layer.weight.dtype != torch.float32:
            continue
        if not enabled:
            vars(layer).pop("forward", None)
        elif layer.weight.numel() >= _ONEDNN_MIN_WEIGHT_COUNT:
            layer.forward = partial(_apply_onednn_linear, layer.weight, layer.bias)


def _apply_onednn_linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    """torch dispatches to oneDNN if ``inputs`` has the mkldnn layout. The weights are not copied."""
    if torch.is_autocast_enabled("cpu") or inputs.numel() < _ONEDNN_MIN_ROW_COUNT * inputs.shape[-1]:
        return linear(inputs, weight, bias)
    return linear(inputs.to_mkldnn(), weight, bias).to_dense()


@contextmanager
def restore_global_settings() -> Iterator[None]:
    """On exit, restore torch's random state, thread count and cuDNN settings, and transformers' logging."""
    cudnn, thread_count = torch.backends.cudnn, torch.get_num_threads()
    conv_precision, rnn_precision = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn_sdp_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    verbosity, progress_bar_enabled = logging.get_verbosity(), logging.is_progress_bar_enabled()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        cudnn.allow_tf32 = conv_precision == rnn_precision == "tf32"  # this legacy flag overwrites both precisions
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv_precision, rnn_precision
        torch.backends.cuda.enable_cudnn_sdp(cudnn_sdp_enabled)
        torch.set_num_threads(thread_count)
        logging.set_verbosity(verbosity)
        if progress_bar_enabled:
            logging.enable_progress_bar()


class BatchRunner:
    """Maps a function over batches in inference mode. An out-of-memory error halves ``batch_size`` permanently."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def map_batches[Item, Result](
        self, function: Callable[[Sequence[Item]], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        start = 0
        while start < len(items):
            batch = items[start : start + self.batch_size]
            try:
                with torch.inference_mode():
                    result = function(batch)
            except (MemoryError, RuntimeError) as error:
                if not _is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise StudyError(
                        "The device runs out of memory on a single item. Try a lower 'precision'."
                    ) from None
                self.batch_size = len(batch) // 2
                log.warning(f"Out of memory: retrying with a batch size of {self.batch_size}.")
                continue
            start += len(batch)
            yield result


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
