"""Helpers for tests that send requests to the stub server."""

from pathlib import Path

from conftest import load_model

from vlm_culture.models.protocols import Question, Request
from vlm_culture.models.settings import Sampling
from vlm_culture.store import Store

SAMPLING = Sampling(temperature=0, top_k=0, top_p=1, max_new_tokens=16)


def send_questions(stub, images=(None,), **settings):
    """Send one question per image, and return each response's (text, is_truncated)."""
    requests = [
        Request(str(index), image, (Question(str(index), f"Values {index}?", index),))
        for index, image in enumerate(images)
    ]
    batches = load_model(stub.address, served_as="served", **settings).generate(requests, SAMPLING)
    return [(response.text, response.is_truncated) for batch in batches for response in batch]


def read_stored_texts(store="store"):
    shards = [shard for directory in Path(store).glob("responses/*") for shard in Store().list_shards_in(directory)]
    return [text for shard in shards for text in shard.read_frame()["text"]]
