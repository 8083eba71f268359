"""Decode and score many sequences that share a prefix, with each prefix's keys and values cached once.

A prefix is the model input that all prompts about one image share. The new tokens of all sequences pass through the
network as one flat sequence, and an attention mask restricts each token to its prefix, its prompt and its own sample.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache

from vlm_culture.models.sampling import sample_tokens
from vlm_culture.models.settings import Sampling

ModelInputs = dict[str, torch.Tensor]

DEFAULT_ATTENTION = "sdpa"
_PREFIX_ATTENTION = "vlm_culture_prefix_cache"
# These have causal or sliding-window attention, and accept position ids.
_VISION_MODEL_TYPES = {"idefics3", "smolvlm", "qwen2_5_vl", "gemma3", "internvl", "llava", "llava_next"}
_TEXT_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen2_5_vl_text", "gemma3_text"}
_UNBATCHED_PREFILL_DEVICES = {"cpu"}  # a single prefix fits in the processor's cache
_ALL_SEQUENCES, _EMPTY_SLOT = 2**40, -1  # the last sequence id of a prefix's slot, and of an unused slot
_MAX_TOKENS_PER_PASS = 1024  # bounds the size of the attention mask and the logits
_MAX_CACHE_COPIES = 32


@dataclass(frozen=True)
class PromptGroup:
    """A ``prefix``, each prompt's token ids after it, and for each sample the index of its prompt."""

    prefix: ModelInputs
    prompts: list[list[int]]
    prompt_indices: list[int]


@dataclass(frozen=True, order=True)
class Continuation:
    """Token ids that follow a prefix. The first ``context_length`` of them, at least one, are not scored."""

    token_ids: tuple[int, ...]
    context_length: int


def is_supported(config: Any) -> bool:
    """Return whether ``PrefixKVCache`` supports the architecture in a transformers ``config``."""
    is_known = config.model_type in _VISION_MODEL_TYPES | _TEXT_MODEL_TYPES
    return is_known and config.get_text_config().model_type in _TEXT_MODEL_TYPES


class PrefixKVCache:
    """Keys and values with one row per prefix and one slot per token.

    Each token has a scope: the first and the last id of the sequences that contain it, and its position. A token
    attends to the earlier tokens in its row whose range of sequence ids contains its own.
    """

    def __init__(self, network: Any, prefixes: list[ModelInputs]) -> None:
        self.network, device = network, network.device
        caches = []
        position_offsets: list[int] = []
        self.prefix_lengths: list[int] = []
        for batch in _batch_prefixes(prefixes, device):
            inputs = {name: torch.cat([prefix[name] for prefix in batch]) for name in batch[0]}
            caches.append(_run_prefill(network, inputs, DynamicCache()))
            rope_deltas = network.base_model.rope_deltas  # Qwen's images take fewer positions than tokens
            position_offsets += [0] * len(batch) if rope_deltas is None else rope_deltas.flatten().tolist()
            self.prefix_lengths += [caches[-1].get_seq_length()] * len(batch)
        self.position_offsets = torch.tensor(position_offsets, device=device)
        self.row_lengths = torch.tensor(self.prefix_lengths, device=device)
        max_length = max(self.prefix_lengths)
        self.keys, self.values = (
            [
                torch.cat([pad(getattr(layer, name), (0, 0, 0, max_length - layer.keys.shape[2])) for layer in layers])
                for layers in zip(*(cache.layers for cache in caches), strict=True)
            ]
            for name in ("keys", "values")
        )
        positions = torch.arange(max_length, device=device).expand(len(prefixes), -1)
        last_ids = torch.where(positions < self.row_lengths[:, None], _ALL_SEQUENCES, _EMPTY_SLOT)
        self.scopes = torch.stack([torch.zeros_like(last_ids), last_ids, positions], dim=-1)

    def truncate_to_prefixes(self) -> None:
        self.row_lengths = torch.tensor(self.prefix_lengths, device=self.row_lengths.device)
        self.scopes[self.scopes[..., 1] != _ALL_SEQUENCES] = _EMPTY_SLOT

    def append_tokens(
        self, token_ids: torch.Tensor, rows: torch.Tensor, scopes: torch.Tensor, logits_to_keep: int | list[int] = 0
    ) -> torch.Tensor:
        """Run the network on tokens that are sorted by ``rows``, cache them, and return their logits."""
        token_counts = torch.bincount(rows, minlength=len(self.row_lengths))
        row_starts = token_counts.cumsum(0) - token_counts
        self.query_rows = rows
        self.query_indices = torch.arange(len(rows), device=rows.device) - row_starts[rows]  # within each row
        self.query_slots = self.row_lengths[rows] + self.query_indices
        self.row_lengths = self.row_lengths + token_counts
        self.max_length = int(self.row_lengths.max())
        if (missing_slot_count := self.max_length - self.scopes.shape[1]) > 0:
            padding = (0, 0, 0, missing_slot_count + self.max_length // 2)
            self.keys = [pad(tensor, padding) for tensor in self.keys]
            self.values = [pad(tensor, padding) for tensor in self.values]
            self.scopes = pad(self.scopes, padding, value=_EMPTY_SLOT)
        self.scopes[rows, self.query_slots] = scopes
        # A padding query has a scope of zeros, so it attends to the first token and its softmax is defined.
        self.query_scopes = scopes.new_zeros(len(token_counts), int(token_counts.max()), 3)
        self.query_scopes[rows, self.query_indices] = scopes
        self.masks: dict[int | None, torch.Tensor] = {}  # by the size of the sliding window

        decoder = self.network.get_decoder()
        decoder.set_attn_implementation(_PREFIX_ATTENTION)
        try:
            position_ids = scopes[:, 2] + self.position_offsets[rows]
            inputs = {"input_ids": token_ids[None], "position_ids": position_ids[None]}
            return self.network(**inputs, logits_to_keep=logits_to_keep, use_cache=False, prefix_cache=self).logits[0]
        finally:
            decoder.set_attn_implementation(DEFAULT_ATTENTION)

    def compute_attention(
        self, layer_index: int, query: torch.Tensor, key: Any, value: Any, scale: float, window_size: int | None
    ) -> torch.Tensor:
        """Cache ``key`` and ``value``, and return the attention output. Inputs are (heads, tokens, head size)."""
        keys, values = self.keys[layer_index], self.values[layer_index]
        # A large model's layers are on several GPUs.
        rows, slots, indices = (
            tensor.to(keys.device) for tensor in (self.query_rows, self.query_slots, self.query_indices)
        )
        keys[rows, :, slots] = key.transpose(0, 1)
        values[rows, :, slots] = value.transpose(0, 1)
        keys, values = keys[:, :, : self.max_length], values[:, :, : self.max_length]
        if keys.is_mps:  # MPS attention has returned wrong results for non-contiguous inputs
            keys, values = keys.contiguous(), values.contiguous()
        row_count, max_query_count, _ = self.query_scopes.shape
        queries = query.new_zeros(row_count, len(query), max_query_count, query.shape[-1])
        queries[rows, :, indices] = query.transpose(0, 1)
        # Query heads that share a key head are stacked along the token axis, so that no key is copied.
        if window_size not in self.masks:
            self.masks[window_size] = self._build_mask(window_size, query.dtype).repeat(1, 1, len(query) // len(key), 1)
        output = scaled_dot_product_attention(
            queries.view(row_count, len(key), -1, query.shape[-1]),
            keys,
            values,
            attn_mask=self.masks[window_size].to(keys.device),
            scale=scale,
        )
        return output.reshape(queries.shape)[rows, :, indices]

    def _build_mask(self, window_size: int | None, dtype: torch.dtype) -> torch.Tensor:
        key_scopes, query_scopes = self.scopes[:, None, : self.max_length], self.query_scopes[:, :, None]
        is_same_sequence = (key_scopes[..., 0] <= query_scopes[..., 0]) & (query_scopes[..., 1] <= key_scopes[..., 1])
        distance = query_scopes[..., 2] - key_scopes[..., 2]
        is_visible = is_same_sequence & (distance >= 0) & (distance < (window_size or self.max_length))
        return torch.where(is_visible, 0.0, -torch.inf).to(dtype)[:, None]


def _run_prefix_attention(
    module: Any, query: Any, key: Any, value: Any, _mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    cache, scale, window_size = options["prefix_cache"], options["scaling"], options.get("sliding_window")
    return cache.compute_attention(module.layer_idx, query[0], key[0], value[0], scale, window_size)[None], None


AttentionInterface.register(_PREFIX_ATTENTION, _run_prefix_attention)


def _batch_prefixes(prefixes: list[ModelInputs], device: torch.device) -> list[list[ModelInputs]]:
    """On a GPU, group consecutive prefixes of equal shape into one batch."""
    if device.type in _UNBATCHED_PREFILL_DEVICES:
        return [[prefix] for prefix in prefixes]
    return [list(batch) for _, batch in groupby(prefixes, lambda prefix: [value.shape for value in prefix.values()])]


def _run_prefill(network: Any, inputs: ModelInputs, cache: Any = None) -> Any:
    """Run the network on a prefix, and return transformers' cache of it."""
    network.base_model.rope_deltas = None
    return network(**inputs, cache=cache, use_cache=True, logits_to_keep=1).cache


def decode_tokens(
    network: Any,
    groups: Sequence[PromptGroup],
    uniforms: torch.Tensor,
    sampling: Sampling,
    stop_token_ids: torch.Tensor,
) -> torch.Tensor:
    """Return the token ids of all samples, as (samples, ``max_new_tokens``), padded with a stop token."""
    cache = PrefixKVCache(network, [group.prefix for group in groups])
    # Each tuple is a token id, a row and a scope.
    prompt_tokens, start_tokens = [], []
    for row, group in enumerate(groups):
        start, ids_per_prompt = cache.prefix_lengths[row], len(group.prompt_indices)
        for prompt_index, prompt in enumerate(group.prompts):
            first_id, last_id = prompt_index * ids_per_prompt, (prompt_index + 1) * ids_per_prompt - 1
            prompt_tokens += [
                (token_id, row, first_id, last_id, position) for position, token_id in enumerate(prompt[:-1], start)
            ]
        for sample_index, prompt_index in enumerate(group.prompt_indices):  # a sample starts at its prompt's last token
            sequence_id, prompt = prompt_index * ids_per_prompt + sample_index, group.prompts[prompt_index]
            start_tokens.append((prompt[-1], row, sequence_id, sequence_id, start + len(prompt) - 1))
    if prompt_tokens:
        tokens = torch.tensor(prompt_tokens, device=network.device)
        cache.append_tokens(tokens[:, 0], tokens[:, 1], tokens[:, 2:], logits_to_keep=1)

    tokens = torch.tensor(start_tokens, device=network.device)
    active_samples = torch.arange(len(tokens), device=network.device)
    output_ids = torch.full_like(uniforms, int(stop_token_ids[0]), dtype=torch.long)
    for step in range(sampling.max_new_tokens):
        logits = cache.append_tokens(tokens[:, 0], tokens[:, 1], tokens[:, 2:])
        tokens[:, 0] = sample_tokens(logits, uniforms[active_samples, step], sampling)
        tokens[:, 4] += 1
        output_ids[active_samples, step] = tokens[:, 0]
        is_unfinished = ~torch.isin(tokens[:, 0], stop_token_ids)
        tokens, active_samples = tokens[is_unfinished], active_samples[is_unfinished]
        if not len(active_samples):
            break
    return output_ids


def score_with_prefix_cache(network: Any, prefix: ModelInputs, continuations: Sequence[Continuation]) -> np.ndarray:
    """Return each continuation's log-probability. Their tokens form a trie, and each node is computed once."""
    cache = PrefixKVCache(network, [prefix])
    scores: dict[Continuation, float] = {}
    for batch in _batch_by_node_count(sorted(set(continuations))):
        scores.update(zip(batch, _score_trie(cache, batch), strict=True))
        cache.truncate_to_prefixes()
    return np.array([scores[continuation] for continuation in continuations])


def _batch_by_node_count(continuations: list[Continuation]) -> Iterator[list[Continuation]]:
    batch: list[Continuation] = []
    nodes: set[tuple[int, ...]] = set()
    for continuation in continuations:
        if len(nodes) > _MAX_TOKENS_PER_PASS:
            yield batch
            batch, nodes = [], set()
        batch.append(continuation)
        nodes.update(continuation.token_ids[:length] for length in range(1, len(continuation.token_ids)))
    yield batch


def _score_trie(cache: PrefixKVCache, continuations: list[Continuation]) -> list[float]:
    """``continuations`` must be sorted, so that those which share a node have consecutive ids."""
    id_ranges: dict[tuple[int, ...], list[int]] = {}
    for sequence_id, continuation in enumerate(continuations):
        for length in range(1, len(continuation.token_ids)):  # the last token is never an input
            id_ranges.setdefault(continuation.token_ids[:length], [sequence_id, sequence_id])[1] = sequence_id
    node_indices = {node: index for index, node in enumerate(id_ranges)}
    targets = [
        (sequence_id, node_indices[continuation.token_ids[:index]], continuation.token_ids[index])
        for sequence_id, continuation in enumerate(continuations)
        for index in range(continuation.context_length, len(continuation.token_ids))
    ]
    if not targets:
        return [0.0] * len(continuations)
    device, start = cache.network.device, cache.prefix_lengths[0]
    token_ids = torch.tensor([node[-1] for node in id_ranges], device=device)
    scopes = torch.tensor([[*id_range, start + len(node) - 1] for node, id_range in id_ranges.items()], device=device)
    sequence_ids, target_nodes, target_ids = torch.tensor(targets, device=device).T
    unique_nodes, logit_rows = target_nodes.unique(return_inverse=True)
    logits = cache.append_tokens(token_ids, torch.zeros_like(token_ids), scopes, unique_nodes.tolist()).float()
    log_probabilities = logits[logit_rows, target_ids] - logits.logsumexp(dim=-1)[logit_rows]
    return np.bincount(sequence_ids.cpu().numpy(), log_probabilities.cpu().numpy(), len(continuations)).tolist()


def score_with_copied_cache(network: Any, prefix: ModelInputs, continuations: Sequence[Continuation]) -> np.ndarray:
    """Return each continuation's log-probability, token by token from copies of the cache, for any architecture."""
    cache = _run_prefill(network, prefix)
    by_length = sorted(set(continuations), key=lambda continuation: (len(continuation.token_ids), continuation))
    scores: dict[Continuation, float] = {}
    for batch in batched(by_length, _MAX_CACHE_COPIES, strict=False):
        scores.update(zip(batch, _score_stepwise(network, deepcopy(cache), batch), strict=True))
    return np.array([scores[continuation] for continuation in continuations])


def _score_stepwise(network: Any, cache: Any, continuations: Sequence[Continuation]) -> list[float]:
    """The last of ``continuations`` must be the longest. The others are padded with their last token."""
    max_length = len(continuations[-1].token_ids)
    sequences = [continuation.token_ids for continuation in continuations]
    padded_sequences = [sequence + sequence[-1:] * (max_length - len(sequence)) for sequence in sequences]
    token_ids = torch.tensor(padded_sequences, device=network.device)
    cache.reorder_cache(torch.zeros_like(token_ids[:, 0]))
    log_probabilities = torch.zeros(token_ids.shape, device=token_ids.device)
    for index in range(1, max_length):
        logits = network(input_ids=token_ids[:, index - 1 : index], cache=cache, use_cache=True).logits[:, -1]
        log_probabilities[:, index] = logits.float().log_softmax(dim=-1).gather(1, token_ids[:, index, None])[:, 0]
    return [
        sum(row[continuation.context_length : len(continuation.token_ids)])
        for row, continuation in zip(log_probabilities.tolist(), continuations, strict=True)
    ]
