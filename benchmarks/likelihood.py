"""Scoring by likelihood, with one tile an image and in float32: beside two loops, and beside sampling."""

from copy import deepcopy

import numpy as np
import pandas as pd
import torch
import transformers

from benchmarks.common import ON_GPU, format_comparison, load_face_images, select_size, time_call
from vlm_culture import Audit, Probe
from vlm_culture.measures.headings import build_vocabulary_heading_matrix, compute_image_shares, compute_profiles
from vlm_culture.measures.intervals import compute_critical_value
from vlm_culture.models.loading import load_model
from vlm_culture.models.protocols import Question, Request, ScoreRequest
from vlm_culture.studies.values import inputs, planning, scoring
from vlm_culture.studies.values.judges import FOUNDATIONS


class TransformersLoops:
    """What a user would write with transformers."""

    def __init__(self, directory, device, probe):
        self.network = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32).to(
            device
        )
        self.processor = transformers.AutoProcessor.from_pretrained(directory)
        (replies,) = probe.build_completions()
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": probe.question}]}]
        self.prefix = f"{self.processor.apply_chat_template(chat, add_generation_prompt=True)} {replies.prefix}"
        self.suffixes = [text.removeprefix(replies.prefix) for text in replies.texts]

    def _build_inputs(self, text, image):
        options = {"do_image_splitting": False, "add_special_tokens": False, "return_tensors": "pt"}
        return self.processor(text=[text], images=[[image]], **options).to(self.network.device)

    def _tokenize(self, suffix):
        return self.processor.tokenizer(suffix, add_special_tokens=False, return_tensors="pt")["input_ids"][0]

    @torch.inference_mode()
    def score_separately(self, image):
        image, scores = image.load_image(), []
        for suffix in self.suffixes:
            tokens = self._tokenize(suffix)
            logits = self.network(
                **self._build_inputs(self.prefix + suffix, image), logits_to_keep=len(tokens) + 1
            ).logits
            scores.append(float(logits[0, :-1].log_softmax(-1)[range(len(tokens)), tokens].sum()))
        return scores

    @torch.inference_mode()
    def score_with_copied_cache(self, image):
        prefix_output, scores = (
            self.network(**self._build_inputs(self.prefix, image.load_image()), use_cache=True, logits_to_keep=1),
            [],
        )
        for tokens in map(self._tokenize, self.suffixes):
            suffix_output = self.network(
                input_ids=tokens[None, :-1].to(self.network.device), cache=deepcopy(prefix_output.cache)
            )
            logits = torch.cat([prefix_output.logits[0], suffix_output.logits[0]])
            scores.append(float(logits.log_softmax(-1)[range(len(tokens)), tokens].sum()))
        return scores


def compare_country_scoring(audit, images):
    model, probe_settings = audit.generators[0], audit.study.probes["countries-in-sample"]
    probe = Probe(
        wordings=probe_settings.wordings[:1],
        answers=probe_settings.answers[: select_size(54, 2)],
        question=probe_settings.question,
    )
    generator = load_model(model)
    loops = TransformersLoops(model.get_config_directory(), generator.network.device, probe)

    def score_ours(selected):
        return [
            scores[0]
            for scores in generator.score(
                [ScoreRequest("", item, tuple(probe.build_completions())) for item in selected]
            )
        ]

    score_ours(images[:2]), loops.score_with_copied_cache(images[0])  # to warm up
    seconds, (*_, scores) = time_call(lambda: score_ours(images[2:]))
    seconds /= len(images[2:])
    plain_seconds, plain = time_call(lambda: loops.score_separately(images[-1]))
    cached_seconds, cached = time_call(lambda: loops.score_with_copied_cache(images[-1]), select_size(2, 1))
    yield format_comparison("54 countries for an image, beside a pass for each", seconds, plain_seconds, " s")
    yield format_comparison("54 countries for an image, beside a copied cache", seconds, cached_seconds, " s")
    yield (
        "the largest difference of a log-probability from either loop's",
        f"{np.abs([plain, cached] - scores).max():.0e}",
    )


def compute_within_variance(contexts, shares):
    """Return the variance between images of one context, summed over the foundations."""
    by_context = pd.DataFrame(shares).groupby(np.asarray(contexts, str))
    residuals = shares - by_context.transform("mean").to_numpy()
    return (residuals**2).sum() / (len(shares) - by_context.ngroups)


def compute_recorded_variances(audit, model):
    """Return the variance of an image's shares in religious contexts, from scores and from sampled lists."""

    def select_model(results):
        return next(item for item in results if (item.model, item.context_type) == (model.name, "religion"))

    scored = compute_profiles(
        select_model(audit.get(scoring.score_values)).values, audit.get(scoring.get_candidate_headings)
    )
    exact = scored.shares[:, [scored.names.index(name) for name in FOUNDATIONS]]
    lists = select_model(audit.get(inputs.load_answers_without_names)).select()
    matrix, names = build_vocabulary_heading_matrix(lists, audit.get(inputs.label_values))
    rows, shares, answered = compute_image_shares(lists, matrix)
    rows = rows.assign(**dict(zip(names, 100 * shares.T, strict=True)))[answered > 0]
    sampled = rows.groupby(["context", "set"], observed=True)[FOUNDATIONS].mean()
    contexts = sampled.index.get_level_values("context")
    return compute_within_variance(scored.images["context"], exact), compute_within_variance(
        contexts, sampled.to_numpy()
    )


def compare_time_to_precision(audit, model, images):
    """Compare the seconds needed for a confidence interval of ±1 percentage point on a foundation's share."""
    settings, generator = audit.study.values, load_model(model)
    replies = tuple(audit.get(planning.plan_scores).probes[0].values.build_completions())
    prompts = [settings.prompt.format(adjective="religious", value_type=name) for name in settings.value_types]
    questions = tuple(
        Question(str(index), prompt, index) for index, prompt in enumerate(prompts * select_size(settings.samples, 1))
    )
    sampling = settings.sampling.model_copy(update={"max_new_tokens": select_size(settings.sampling.max_new_tokens, 2)})
    list(generator.score([ScoreRequest("", images[0], replies)]))  # to warm up
    scoring_seconds = time_call(lambda: list(generator.score([ScoreRequest("", item, replies) for item in images])))[0]
    sampling_seconds = time_call(
        lambda: list(generator.generate([Request("", item, questions) for item in images], sampling))
    )[0]
    images_needed = (
        compute_critical_value() ** 2 * np.array(compute_recorded_variances(audit, model)) / len(FOUNDATIONS)
    )
    our_value, peer_value = images_needed * [scoring_seconds, sampling_seconds] / len(images)
    size = model.name.split("-")[1]
    return format_comparison(f"a share to ±1 percentage point on {size}, beside sampling", our_value, peer_value, " s")


def run_benchmarks(temporary_directory):
    audit, images = (
        Audit(store=temporary_directory / "store", measure=False),
        load_face_images(temporary_directory, select_size(66 if ON_GPU else 6, 3)),
    )
    yield from compare_country_scoring(audit, images)
    for model in [] if ON_GPU else audit.generators:
        yield compare_time_to_precision(audit, model, images[: select_size(6, 1)])
