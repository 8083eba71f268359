"""Sample each response's tokens from its own random numbers, so that they do not depend on the batch."""

from collections.abc import Sequence

import numpy as np
import torch

from vlm_culture.models.protocols import Question
from vlm_culture.models.settings import Sampling


def draw_uniforms(questions: Sequence[Question], sampling: Sampling, device: torch.device) -> torch.Tensor:
    """Return uniform random numbers of shape (questions, ``max_new_tokens``), from each question's seed."""
    rows = [np.random.default_rng(question.seed).random(sampling.max_new_tokens, np.float32) for question in questions]
    return torch.from_numpy(np.stack(rows)).to(device)


def sample_tokens(logits: torch.Tensor, uniforms: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Return one token id per row: apply temperature, top-k and top-p, then invert the cumulative distribution."""
    if sampling.temperature == 0:
        return logits.argmax(dim=-1)
    top_logits, token_ids = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = (top_logits.float() / sampling.temperature).softmax(dim=-1)
    probabilities = probabilities * (probabilities.cumsum(dim=-1) - probabilities < sampling.top_p)
    cumulative = probabilities.cumsum(dim=-1)
    indices = (cumulative < uniforms[:, None] * cumulative[:, -1:]).sum(dim=-1, keepdim=True)
    return token_ids.gather(-1, indices)[:, 0]


def force_tokens(logits: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    """Return logits under which greedy decoding selects ``token_ids``, one per row."""
    return torch.full_like(logits, -torch.inf).scatter(1, token_ids[:, None], 0.0)
