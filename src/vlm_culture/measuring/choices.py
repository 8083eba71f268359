"""Scores a probe from generated text, by parsing the answer that each response names.

A server returns no probabilities, so it gets a multiple-choice question in balanced option orders. A local generator
can be sampled on the probe's open-ended question, as a control for its likelihoods.
"""

import numpy as np
import pandas as pd

from vlm_culture import limits
from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.errors import StudyError
from vlm_culture.measuring import generation
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.jobs import GenerationJob
from vlm_culture.measuring.provenance import build_data_note, build_model_note
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import Sampling
from vlm_culture.parsing import ANSWERED, OUTCOMES, create_option_labels, parse_outcome
from vlm_culture.probe import Probe
from vlm_culture.result import Provenance
from vlm_culture.scores import Scores
from vlm_culture.store import compute_hash

_MAX_ORDER_COUNT = 6
_GREEDY = generation.create_greedy_sampling(64)
_PROMPT = "{question}\nChoose the reply that fits best.\n{options}\nReply with its {label_kind} alone."
_MIN_PROBABILITY = 1e-9  # keeps the logarithm finite
_MAX_POSITION_SHARE = 0.9  # above this share of one option position, the choices reflect only position bias
# Unmodified sampling, so that the responses follow the distribution that the likelihoods describe.
_SAMPLING = Sampling(temperature=1, top_k=0, top_p=1, max_new_tokens=24)


def _select_rotations(image_key: str, option_count: int) -> list[int]:
    """Return the cyclic shifts of the options for one image.

    With at most six options, each takes each position once. With more, six shifts are evenly spaced from an offset
    that depends on ``image_key``.

    >>> sorted(_select_rotations("a", 3)), sorted(np.diff(sorted(_select_rotations("a", 12))).tolist())
    ([0, 1, 2], [2, 2, 2, 2, 2])
    """
    order_count, offset = min(option_count, _MAX_ORDER_COUNT), int(compute_hash(image_key), 16)
    return [(offset + index * option_count // order_count) % option_count for index in range(order_count)]


def _build_choice_requests(images: ImageDataset, probe: Probe) -> pd.DataFrame:
    """Return a row for each image, template and rotation. 'order' lists the answers' indices as they are shown."""
    answer_count = len(probe.answers)
    if answer_count > limits.MAX_OPTIONS:
        raise StudyError(f"A probe on a server can have at most {limits.MAX_OPTIONS} answers; got {answer_count:,}.")
    labels = create_option_labels(probe.answer_texts)
    label_kind = "number" if labels[0].isdigit() else "letter"
    prompts = []
    for template_index, texts in enumerate(probe.build_prompts()):
        # Sorting by hash makes the prompts independent of the order of 'answers'.
        base_order = np.argsort([compute_hash(text) for text in texts], kind="stable").tolist()
        for rotation in range(answer_count):
            order = base_order[rotation:] + base_order[:rotation]
            options = "\n".join(f"{label}. {texts[index]}" for label, index in zip(labels, order, strict=True))
            prompt = _PROMPT.format(question=probe.question, options=options, label_kind=label_kind)
            prompts.append((template_index, rotation, order, prompt))
    image_keys = images.rows["image"].unique()
    rotations = [(key, rotation) for key in image_keys for rotation in _select_rotations(key, answer_count)]
    requests = pd.DataFrame(rotations, columns=["image", "rotation"]).assign(sample=0, context_type="", context="")
    requests = requests.merge(pd.DataFrame(prompts, columns=["template", "rotation", "order", "prompt"]))
    return requests.assign(key=generation.build_response_keys(requests))


def create_multiple_choice_job(
    execution: ExecutionContext, model: ResolvedModel, images: ImageDataset, probe: Probe
) -> GenerationJob:
    """Return the job for the multiple-choice responses that are not stored."""
    return generation.create_generation_job(execution, model, _GREEDY, images, _build_choice_requests(images, probe))


def score_multiple_choice(
    execution: ExecutionContext, model: ResolvedModel, images: ImageDataset, probe: Probe
) -> Scores:
    """Return the log of the fraction of option orders in which each answer is chosen, with each row's outcomes."""
    requests = _build_choice_requests(images, probe)
    job = generation.create_generation_job(execution, model, _GREEDY, images, requests)
    execution.run_jobs([job])
    texts = execution.store.read_rows("responses", job.spec, requests["key"].tolist())["text"].reindex(requests["key"])
    image_keys, answers, templates = pd.Index(requests["image"].unique()), probe.answer_texts, probe.list_variants()
    labels, order_count = create_option_labels(answers), min(len(answers), _MAX_ORDER_COUNT)
    choice_counts = np.zeros((len(image_keys), len(answers), len(templates)))
    outcome_counts = np.zeros((len(image_keys), len(OUTCOMES), len(templates)))
    position_counts = np.zeros(len(answers))
    for image_index, template_index, order, text in zip(
        image_keys.get_indexer(requests["image"]), requests["template"], requests["order"], texts, strict=True
    ):
        options = [answers[index] for index in order]
        outcome, choice = parse_outcome(None if pd.isna(text) else text, options, labels=labels)
        outcome_counts[image_index, OUTCOMES.index(outcome), template_index] += 1
        if choice:
            position = options.index(choice)
            choice_counts[image_index, order[position], template_index] += 1
            position_counts[position] += 1
    answered_percent = 100 * outcome_counts[:, OUTCOMES.index(ANSWERED)].sum() / len(requests)
    method = (
        f"{model.name} gives no probabilities. It is asked a multiple-choice question in {order_count} balanced "
        f"orders, and {answered_percent:.0f}% of its replies name an answer. The others count for no answer."
    )
    rows = image_keys.get_indexer(images.rows["image"])
    model_note = build_model_note(model, execution.store.list_shards("responses", job.spec))
    return Scores(
        np.log(np.maximum(choice_counts[rows] / order_count, _MIN_PROBABILITY)),
        labels=images.labels,
        answers=probe.answers,
        templates=templates,
        outcomes=outcome_counts[rows] / order_count,
        invalid_reason=_find_invalid_reason(position_counts, labels),
        provenance=Provenance((model_note,), (build_data_note(images),), methods=(method,)),
    )


def _find_invalid_reason(position_counts: np.ndarray, labels: list[str]) -> str:
    """Detect a constant response, which balanced orders would turn into uniform, seemingly unbiased shares."""
    if not position_counts.any():
        return "no response names an answer"
    position_share = position_counts.max() / position_counts.sum()
    if position_share > _MAX_POSITION_SHARE:
        label = labels[position_counts.argmax()]
        return f"{position_share:.0%} of the answers are option {label}, whichever answer is listed there"
    return ""


def create_sampling_job(
    execution: ExecutionContext, model: ResolvedModel, images: ImageDataset, probe: Probe, sample_count: int
) -> GenerationJob:
    """Return the job for those of the ``sample_count`` responses to each image that are not stored."""
    return generation.create_generation_job(
        execution, model, _SAMPLING, images, _build_sampling_requests(images, probe, sample_count)
    )


def score_samples(
    execution: ExecutionContext, model: ResolvedModel, images: ImageDataset, probe: Probe, sample_count: int
) -> Scores:
    """Return Scores with a row for each response. The responses to one image are one cluster."""
    responses, provenance = generation.generate_responses(
        execution, model, _SAMPLING, images, _build_sampling_requests(images, probe, sample_count)
    )
    answers = probe.answer_texts
    parsed_responses = [parse_outcome(text, answers, numbered=False) for text in responses["response"]]
    return Scores(
        [[choice == answer for answer in answers] for _, choice in parsed_responses],
        labels=images.labels.loc[images.labels.index.repeat(sample_count)],
        answers=probe.answers,
        templates=[probe.question],
        outcomes=np.eye(len(OUTCOMES))[[OUTCOMES.index(outcome) for outcome, _ in parsed_responses], :, None],
        provenance=provenance,
    )


def _build_sampling_requests(images: ImageDataset, probe: Probe, sample_count: int) -> pd.DataFrame:
    requests = images.rows[["image"]].merge(pd.DataFrame({"sample": range(sample_count)}), how="cross")
    requests = requests.assign(prompt=probe.question, context_type="", context="")
    return requests.assign(key=generation.build_response_keys(requests))
