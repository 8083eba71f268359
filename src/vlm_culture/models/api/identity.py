"""Detect changed weights behind a server's URL and model name, before stored responses are reused.

A server's fingerprint has two parts: the metadata that it reports, and its greedy answers to fixed prompts. The store
keeps hashes of both. A non-deterministic server has only the first.
"""

from dataclasses import dataclass, field

import pyarrow as pa

from vlm_culture.errors import StudyError
from vlm_culture.models.api.client import Client, RequestError
from vlm_culture.models.api.payloads import CHECK_PROMPTS, CHECK_SAMPLING, NEUTRAL_SAMPLING_FIELDS, create_check_image
from vlm_culture.models.protocols import Question
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import get_public_name
from vlm_culture.store import Manifest, compute_hash
from vlm_culture.store.migration import has_unverifiable_responses

_REPEAT_COUNT = 3
_MIN_CHANGED_ANSWERS = 2  # different hardware can flip one near-tie
_TIMEOUT_SECONDS = 60


@dataclass
class _Fingerprint:
    """Hashes of a server's metadata, by field, and of its repeatable answers, by the hash of the prompt."""

    metadata: dict[str, str] = field(default_factory=dict)
    answers: dict[str, str] = field(default_factory=dict)


def check_server_identity(model: ResolvedModel, manifest: Manifest) -> bool:
    """Compare a server with its stored fingerprint, and raise StudyError if its weights have changed.

    Parameters
    ----------
    model
        A served model.
    manifest
        Its store holds the fingerprints. It receives a notice if the comparison is inconclusive.

    Returns
    -------
    bool
        Whether the server responded.
    """

    def warn_unchecked(reason: str) -> None:
        manifest.add_notice(f"Stored answers of '{model.name}' are used unchecked against new weights: {reason}.")

    shards = manifest.store.list_shards("servers", model.spec)
    stored = _Fingerprint()
    for shard in reversed(shards):  # the earliest record of each part takes precedence
        stored.metadata |= shard.metadata["reported"]
        stored.answers = shard.metadata["answers"] or stored.answers
    # One request confirms a stored answer. A new answer needs several to show that it is repeatable.
    current = _fetch_fingerprint(model, repeat_count=1 if stored.answers else _REPEAT_COUNT)
    if current and any(_count_changes(stored, current)):
        current = _fetch_fingerprint(model, _REPEAT_COUNT)
    if current is None:
        warn_unchecked("its server does not respond, or its key is missing")
        return False

    changed_field_count, changed_answer_count = _count_changes(stored, current)
    if changed_field_count or changed_answer_count >= _MIN_CHANGED_ANSWERS:
        reason = "it reports another model"
        if changed_answer_count:
            reason = f"it answers {changed_answer_count} of {len(current.answers)} fixed prompts differently"
        raise StudyError(
            f"The server for '{model.name}' does not run the weights whose answers are stored: {reason}. Give the "
            "model a new 'revision' in the study to measure these weights, or read the old answers with --no-measure."
        )

    has_older_answers = (
        shards[0].metadata["has_older_answers"] if shards else has_unverifiable_responses(manifest.store, model.spec)
    )
    if current.metadata.keys() - stored.metadata.keys() or (current.answers and not stored.answers):
        rows = pa.table({"key": [compute_hash([current.metadata, current.answers])]})
        notes = {"reported": current.metadata, "answers": current.answers, "has_older_answers": has_older_answers}
        manifest.store.try_write_rows("servers", model.spec, rows, **notes)
    if has_older_answers:
        warn_unchecked("some are older than the store's first record of its server")
    elif changed_answer_count:
        warn_unchecked("its server answers one fixed prompt differently")
    elif not current.answers:
        warn_unchecked("its server gives no repeatable answers to compare")
    return True


def _count_changes(stored: _Fingerprint, current: _Fingerprint) -> list[int]:
    """Return how many metadata fields, and how many answers, are in both fingerprints and differ."""
    pairs = (stored.metadata, current.metadata), (stored.answers, current.answers)
    return [sum(old[key] != new[key] for key in old.keys() & new.keys()) for old, new in pairs]


def _fetch_fingerprint(model: ResolvedModel, repeat_count: int) -> _Fingerprint | None:
    """Send each fixed prompt ``repeat_count`` times. Return None if the server is unreachable or its key is missing."""
    try:
        client = _create_greedy_client(model)
        fingerprint = _Fingerprint(metadata=_fetch_metadata(client))
        supports_greedy = "temperature" not in client.entry.request
        model_names = set()
        for prompt in CHECK_PROMPTS:
            answers = _fetch_answers(client, prompt, repeat_count)
            model_names |= {name for name, _ in answers}
            texts = {text for _, text in answers}
            if len(texts) > 1 or not supports_greedy:
                fingerprint.answers = {}
                break
            if any(texts):
                fingerprint.answers[compute_hash(prompt)] = compute_hash(texts.pop())
    except StudyError, RequestError:
        return None
    if len(model_names) == 1 and any(model_names):  # a hosted alias reports the name of the snapshot behind it
        fingerprint.metadata["answers_as"] = compute_hash(get_public_name(model_names.pop()))
    return fingerprint


def _create_greedy_client(model: ResolvedModel) -> Client:
    """Use the entry's ``request`` without the temperature that it sets. A temperature of None is still omitted.

    The neutral sampling fields are omitted too: stored fingerprints were computed with the server's defaults.
    """
    request = {name: value for name, value in model.entry.request.items() if name != "temperature" or value is None}
    entry = model.entry.model_copy(update={"request": dict.fromkeys(NEUTRAL_SAMPLING_FIELDS) | request})
    return Client(entry, _TIMEOUT_SECONDS)


def _fetch_metadata(client: Client) -> dict[str, str]:
    """Hash the weights' path (vLLM) and size (llama.cpp). Timestamps and ids change at every restart."""
    listing = next((model for model in client.list_models() if model["id"] == client.entry.served_as), {})
    size = listing["meta"].get("size") if isinstance(listing.get("meta"), dict) else None
    # Each job may copy the same weights to a new directory, so only the last path component is used.
    metadata = {"root": get_public_name(str(listing.get("root") or "")), "size": size}
    return {name: compute_hash(value) for name, value in metadata.items() if value}


def _fetch_answers(client: Client, prompt: str, repeat_count: int) -> list[tuple[str, str]]:
    """Return each response's model name and text, or none if a request fails, as an image does on a text-only model."""
    image = create_check_image(prompt)
    try:
        completions = [client.send_request(Question("", prompt, 0), image, CHECK_SAMPLING) for _ in range(repeat_count)]
    except RequestError as error:
        if error.is_unreachable:
            raise
        return []
    # A reasoning model may reach the token limit before its answer starts.
    return [
        (completion.model, completion.reasoning + completion.text)
        for completion in completions
        if completion.text is not None
    ]
