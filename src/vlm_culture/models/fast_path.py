"""Verify a model's fast path against its library's reference path, on real inputs and on the device in use.

If the two differ by more than rounding, or the fast path raises an exception, the fast path is disabled.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from vlm_culture.datasets.images import ImageReference
from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.models.protocols import Request, ScoreRequest
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.runtime import BatchRunner, TorchModel
from vlm_culture.models.sampling import force_tokens
from vlm_culture.models.settings import Sampling
from vlm_culture.progress import log

_MIN_CPU_ITEM_COUNT = 64  # a smaller CPU job is not verified, since that would add noticeably to its time
_GREEDY = Sampling(temperature=0, top_k=0, top_p=1, max_new_tokens=12)
_VECTOR_TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.08}  # distance between unit vectors
_LOG_PROBABILITY_TOLERANCES = {"float32": 0.01, "float16": 0.25, "bfloat16": 1.0}

_verified_item_types: WeakKeyDictionary[TorchModel, set[type]] = WeakKeyDictionary()


def verify_fast_path(loaded_model: TorchModel, model: ResolvedModel, items: Sequence[Any], is_long_run: bool) -> None:
    """Disable the fast path, with a warning, if it is wrong. Each loaded model is verified once per item type.

    Parameters
    ----------
    loaded_model : TorchModel
        The result of ``load_model(model)``.
    model : ResolvedModel
        Supplies the name and the precision.
    items : sequence
        A job's images, texts or requests. Only a few of them are run.
    is_long_run : bool
        Whether to verify even a small job on a CPU.
    """
    is_small_job = loaded_model.device.type == "cpu" and len(items) < _MIN_CPU_ITEM_COUNT and not is_long_run
    verified_types = _verified_item_types.setdefault(loaded_model, set())
    if is_small_job or not loaded_model.use_fast_path or type(items[0]) in verified_types:
        return
    compare, tolerances = _COMPARISONS[type(items[0])]
    try:
        difference = compare(loaded_model, items)
    except StudyError:
        raise
    except Exception as error:  # an untested device or library version may fail in any way
        _disable_fast_path(loaded_model, model, f"fails ({summarize_error(error)})")
        return
    verified_types.add(type(items[0]))
    if not difference <= tolerances[model.entry.precision]:  # also True for NaN
        _disable_fast_path(loaded_model, model, f"differs from its library's by {difference:.2g}")


def _disable_fast_path(loaded_model: TorchModel, model: ResolvedModel, reason: str) -> None:
    log.warning(
        f"On {loaded_model.device_name}, the fast path of {model.name} {reason}. "
        "Falling back to the library's slower path."
    )
    loaded_model.set_fast_path(False)
    loaded_model.device_name += ", plain path"


@contextmanager
def _use_reference_path(loaded_model: TorchModel) -> Iterator[None]:
    loaded_model.set_fast_path(False)
    try:
        yield
    finally:
        loaded_model.set_fast_path(True)


def _compute_path_difference(loaded_model: TorchModel, compute: Callable[[], Any]) -> np.ndarray:
    """Return the fast path's arrays from ``compute``, concatenated, minus the reference path's."""
    actual = np.concatenate(list(compute()))
    with _use_reference_path(loaded_model):
        return actual - np.concatenate(list(compute()))


def _compare_image_embeddings(encoder: Any, images: Sequence[ImageReference]) -> float:
    differences = _compute_path_difference(encoder, partial(encoder.embed_images, images[:2]))
    return float(np.linalg.norm(differences, axis=-1).max())


def _compare_text_embeddings(encoder: Any, texts: Sequence[str]) -> float:
    sample_texts = [min(texts, key=len), max(texts, key=len)]
    differences = _compute_path_difference(encoder, partial(encoder.embed_texts, sample_texts))
    return float(np.linalg.norm(differences, axis=-1).max())


def _compare_scores(generator: Any, requests: Sequence[ScoreRequest]) -> float:
    """Compare three texts of two questions only, since the reference path takes a step per token."""
    request = _sort_images_first(requests)[0]
    first_and_last = dict.fromkeys([request.replies[0], request.replies[-1]])
    replies = tuple(replace(completions, texts=completions.texts[:3]) for completions in first_and_last)
    sample_requests = [replace(request, replies=replies)]
    return float(np.abs(_compute_path_difference(generator, lambda: next(generator.score(sample_requests)))).max())


def _compare_responses(generator: Any, requests: Sequence[Request]) -> float:
    """Return the largest logit gap of any greedy token. The texts may differ, since rounding can break near-ties."""
    first_request, *other_requests = _sort_images_first(requests)
    questions_by_prompt = {question.prompt: question for question in first_request.questions}
    sample_requests = [replace(first_request, questions=tuple(questions_by_prompt.values())[:2])]
    if other_requests and bool(other_requests[0].image) == bool(first_request.image):
        sample_requests.append(replace(other_requests[0], questions=other_requests[0].questions[-1:]))
    runner = BatchRunner(len(sample_requests))
    sequences = list(chain(*runner.map_batches(partial(generator.generate_token_ids, _GREEDY), sample_requests)))
    inputs = [(request.image, question.prompt) for request in sample_requests for question in request.questions]
    with _use_reference_path(generator), torch.inference_mode():
        gaps = [
            _compute_max_logit_gap(generator, image, prompt, token_ids)
            for (image, prompt), token_ids in zip(inputs, sequences, strict=True)
        ]
    return float(np.max(gaps))


def _compute_max_logit_gap(generator: Any, image: ImageReference | None, prompt: str, token_ids: list[int]) -> float:
    """Force transformers' ``generate`` to emit ``token_ids``, and return how far any is below the top logit."""
    gaps: list[float] = []

    def force_next_token(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        token_id = token_ids[len(gaps)]
        gaps.append(float(logits.max() - logits[0, token_id]))
        return force_tokens(logits, torch.tensor([token_id], device=logits.device))

    inputs = generator.build_inputs(prompt, image.load_image() if image else None)
    options = {"do_sample": False, "max_new_tokens": len(token_ids)}
    generator.network.generate(**inputs, **options, logits_processor=[force_next_token])
    return float(np.max(gaps))


def _sort_images_first(requests: Sequence[Any]) -> list[Any]:
    return sorted(requests, key=lambda request: request.image is None)


_COMPARISONS: dict[type, tuple[Callable[[Any, Any], float], dict[str, float]]] = {
    ImageReference: (_compare_image_embeddings, _VECTOR_TOLERANCES),
    str: (_compare_text_embeddings, _VECTOR_TOLERANCES),
    ScoreRequest: (_compare_scores, _LOG_PROBABILITY_TOLERANCES),
    Request: (_compare_responses, _LOG_PROBABILITY_TOLERANCES),
}
