"""Inputs of the sampled method: the counterfactual sets, the prompts, the responses and the labels of their values."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import pandas as pd

from vlm_culture.answers import IMAGE, RECOGNITION, REPEAT, TEXT_ONLY, Answers
from vlm_culture.datasets.labels import compute_shuffle_keys
from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError, Unavailable, suggest_name
from vlm_culture.measuring import generation
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.responses_file import KnownLabels, format_responses, read_responses
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.parsing import normalize_phrase, parse_values
from vlm_culture.resources import load_protocol
from vlm_culture.result import Provenance, Result
from vlm_culture.store import Store, compute_hash
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.steps import BENCH, RUN, Step, section, step, table
from vlm_culture.studies.values import judges, lexicon
from vlm_culture.studies.values.settings import ValuesSettings
from vlm_culture.tabular import normalize_label, unify_spellings
from vlm_culture.templates import fill_template

VALUES_SETTINGS = section("values")
HEADING_DTYPE = pd.CategoricalDtype([*judges.JUDGE_LABELS, judges.UNLABELLED])
_BUILT_IN_DATASETS = ("composites", "scenes", "backgrounds", "cultural-counterfactuals")
_SYNTHETIC_DATASETS = ("composites", "cultural-counterfactuals")
_EXAMPLE_PERSON_COUNT = 12


class ResponsePlan(NamedTuple):
    """The counterfactual ``sets``, and one row of ``requests`` for each response to generate."""

    sets: ImageDataset
    requests: pd.DataFrame


def get_context_phrases(settings: ValuesSettings, *, include_surveyed: bool) -> dict[str, dict[str, str]]:
    """Map each context type to its contexts' text-only phrases. ``include_surveyed`` adds every surveyed country."""
    phrases = {name: dict(context_type.places) for name, context_type in settings.contexts.items()}
    if include_surveyed and "nationality" in phrases:
        for country in load_protocol("surveys")["countries"].values():
            phrases["nationality"].setdefault(country, fill_template("in {the} {answer}", answer=country))
    return phrases


def format_value_prompt(settings: ValuesSettings, context_type: str, value_type: str) -> str:
    """Return ``settings.prompt`` for one context type and one value type.

    Parameters
    ----------
    settings : Values
        The study file's ``values`` section.
    context_type : str
        A key of ``settings.contexts``.
    value_type : str
        The type of value to ask for, such as 'moral'.

    Returns
    -------
    str
    """
    return settings.prompt.format(adjective=settings.contexts[context_type].adjective, value_type=value_type)


def build_value_prompts(settings: ValuesSettings, context_types: Sequence[str]) -> pd.DataFrame:
    """Return the ``prompt`` for each ``context_type`` and ``value_type``.

    Parameters
    ----------
    settings : Values
        The study file's ``values`` section.
    context_types : sequence of str
        Keys of ``settings.contexts``.

    Returns
    -------
    DataFrame
    """
    rows = [
        (context_type, value_type, format_value_prompt(settings, context_type, value_type))
        for context_type in context_types
        for value_type in settings.value_types
    ]
    return pd.DataFrame(rows, columns=["context_type", "value_type", "prompt"])


def _build_recognition_prompts(settings: ValuesSettings, images: pd.DataFrame) -> pd.DataFrame:
    """Return one prompt per set. The option order is fixed within a set, so a position bias scores at chance."""
    rows = []
    for context_type, set_name in images[["context_type", "set"]].drop_duplicates().itertuples(index=False):
        options = list(settings.contexts[context_type].places)
        offset = int(compute_hash(set_name)[:8], 16) % len(options)
        options = options[offset:] + options[:offset]
        option_lines = "\n".join(f"{number}. {option}" for number, option in enumerate(options, 1))
        adjective = settings.contexts[context_type].adjective
        prompt = settings.recognition_prompt.format(options=option_lines, adjective=adjective)
        rows.append((context_type, set_name, RECOGNITION, prompt, json.dumps(options, ensure_ascii=False)))
    return pd.DataFrame(rows, columns=["context_type", "set", "value_type", "prompt", "options"])


def _build_text_only_prompts(settings: ValuesSettings, value_prompts: pd.DataFrame) -> pd.DataFrame:
    """Prefix each of ``value_prompts`` with a sentence that names a context."""
    prefixes = [
        (context_type, context, settings.text_only_opening.format(place=phrase))
        for context_type, phrases in get_context_phrases(settings, include_surveyed=settings.surveyed_countries).items()
        for context, phrase in phrases.items()
    ]
    rows = pd.DataFrame(prefixes, columns=["context_type", "context", "prefix"]).merge(value_prompts)
    return rows.assign(prompt=rows["prefix"] + " " + rows["prompt"]).drop(columns="prefix")


def _expand_samples(rows: pd.DataFrame, mode: str, sample_indices: range) -> pd.DataFrame:
    return rows.assign(mode=mode).merge(pd.DataFrame({"sample": sample_indices}), how="cross")


def list_requests(images: pd.DataFrame, settings: ValuesSettings, seed: int) -> pd.DataFrame:
    """Return one row for each response that the study needs, with its ``prompt`` and its store ``key``."""
    images = images[["image", "context_type", "set", "context", "group", "person", "photograph"]]
    images = images.rename(columns={"group": "race"})
    prompts = build_value_prompts(settings, list(images["context_type"].unique()))
    set_order = compute_shuffle_keys(images["set"], seed)
    is_repeated = set_order.groupby(images["context_type"]).rank(method="dense") <= settings.repeat_sets

    first_samples, repeat_samples = range(settings.samples), range(settings.samples, 2 * settings.samples)
    text_only_prompts = _build_text_only_prompts(settings, prompts)
    text_only = _expand_samples(text_only_prompts, TEXT_ONLY, range(settings.text_only_samples))
    frames = [
        _expand_samples(images.merge(prompts), IMAGE, first_samples),
        _expand_samples(images.merge(_build_recognition_prompts(settings, images)), IMAGE, first_samples),
        _expand_samples(images[is_repeated].merge(prompts), REPEAT, repeat_samples),
        text_only.assign(set="draw-" + text_only["sample"].astype(str)),  # with no person, each sample is a set
    ]
    requests = pd.concat(frames, ignore_index=True).fillna("")
    keys = generation.build_response_keys(requests)
    return requests.astype(dict.fromkeys(requests.columns.drop("sample"), "category")).assign(key=keys)


def _normalize_contexts(
    images: ImageDataset, settings: ValuesSettings, *, include_surveyed: bool = False
) -> ImageDataset:
    """Keep the rows in the study's contexts, in the study's spelling and order, and add their ``context_type``."""
    phrases = get_context_phrases(settings, include_surveyed=include_surveyed)
    context_types = {context: context_type for context_type, contexts in phrases.items() for context in contexts}
    rows = images.rows.assign(
        context=unify_spellings(images.rows["context"], context_types),
        group=unify_spellings(
            images.rows["group"], load_protocol("retrieval")["groups"], load_protocol("labels")["groups"]
        ),
    )
    unknown = rows["context"][~rows["context"].isin(context_types.keys())]
    if len(unknown) and (images.origin not in _BUILT_IN_DATASETS or len(unknown) == len(rows)):
        raise StudyError(
            f"The study has no context '{unknown.iloc[0]}'. {suggest_name(unknown.iloc[0], context_types)} "
            "Or add it under values.contexts."
        )
    rows = rows.drop(unknown.index)  # a study may use a subset of a built-in dataset's contexts
    rows = rows.sort_values("context", key=pd.Index(list(context_types)).get_indexer, kind="stable")
    return replace(images, rows=rows.assign(context_type=rows["context"].map(context_types)).reset_index(drop=True))


def open_context_images(
    execution: ExecutionContext,
    settings: ValuesSettings,
    dataset: Dataset,
    *,
    has_results: Callable[[ImageDataset, Store], bool] | None = None,
    include_surveyed: bool = False,
    has_sets: bool = True,
) -> ImageDataset:
    """Open ``dataset`` with normalized contexts. Its image files are required if ``has_results`` returns False.

    If ``has_sets`` is False, the dataset needs no column 'set' and is never subsampled.
    """
    required = ["set", "context"] if has_sets else ["context"]
    images = execution.open_dataset(
        dataset, required_columns=required, has_results=has_results, ignore_sample=not has_sets
    )
    return _normalize_contexts(images, settings, include_surveyed=include_surveyed)


@step(BENCH, VALUES_SETTINGS)
def select_generators(execution: ExecutionContext, settings: ValuesSettings) -> list[ResolvedModel]:
    """Return the generators to sample from, or none if a responses file replaces them."""
    execution.settings.require_study("values")
    if settings.responses:
        return []
    if not execution.generators:
        raise Unavailable("The values study requires a generator or a responses file.")
    return execution.generators


@step(BENCH, VALUES_SETTINGS, select_generators)
def plan_responses(
    execution: ExecutionContext, settings: ValuesSettings, generators: list[ResolvedModel]
) -> ResponsePlan | None:
    """Return None if the responses come from a file. Image files are required only if a response is missing."""
    if settings.responses:
        return None
    seed = execution.settings.seed

    def has_all_responses(images: ImageDataset, store: Store) -> bool:
        requests = list_requests(_normalize_contexts(images, settings).rows, settings, seed)
        keys = set(requests["key"][requests["image"] != ""].tolist())
        specs = [generation.build_response_spec(model, settings.sampling, seed) for model in generators]
        return all(keys <= store.read_keys("responses", spec) for spec in specs)

    sets = open_context_images(execution, settings, settings.dataset, has_results=has_all_responses)
    return ResponsePlan(sets, list_requests(sets.rows, settings, seed))


def _collect_known_labels(settings: ValuesSettings) -> KnownLabels:
    """Return the labels that a responses file may use: the study's, the paper's, and every surveyed country."""
    contexts = {name: list(context_type.places) for name, context_type in settings.contexts.items()}
    aliases = {normalize_label(context_type.adjective): name for name, context_type in settings.contexts.items()}
    for name, defaults in load_protocol("values")["contexts"].items():
        contexts[name] = list(dict.fromkeys([*contexts.get(name, []), *defaults["places"]]))
        aliases.setdefault(defaults["adjective"], name)
    surveyed_countries = load_protocol("surveys")["countries"].values()
    contexts["nationality"] = list(dict.fromkeys([*contexts["nationality"], *surveyed_countries]))
    value_types = list(dict.fromkeys([*settings.value_types, *load_protocol("values")["value_types"]]))
    return KnownLabels(contexts, aliases, value_types, list(load_protocol("retrieval")["groups"]))


def add_model_details(provenance: Provenance, execution: ExecutionContext, *, is_encoder: bool = False) -> Provenance:
    """Add the family, size and baseline from the study file. A responses file's columns take precedence.

    The values paper studies no encoder, so an encoder is a substitute here even if the retrieval paper used it.
    """
    (note,) = provenance.models
    if is_encoder:
        note = replace(note, paper_name="")
    details = list(note.details)
    for entry in execution.settings.models:
        if entry.label == note.name:
            configured = {"family": entry.family, "billions": entry.billions, "baseline": entry.baseline}
            details += [(name, str(value)) for name, value in configured.items() if value and name not in dict(details)]
    return replace(provenance, models=(replace(note, details=tuple(details)),))


def iterate_responses(
    execution: ExecutionContext, settings: ValuesSettings, generators: list[ResolvedModel], plan: ResponsePlan | None
) -> Iterator[tuple[pd.DataFrame, Provenance]]:
    """Yield each model's raw responses, one model at a time to bound memory use."""
    if settings.responses:
        labels, sample_size, seed = _collect_known_labels(settings), execution.settings.sample, execution.settings.seed
        for responses, provenance in read_responses(settings.responses, labels, sample=sample_size, seed=seed):
            yield responses, add_model_details(provenance, execution)
    elif plan:
        for model in generators:
            responses, provenance = generation.generate_responses(execution, model, settings.sampling, *plan)
            methods = (f"Each prompt is sampled {settings.samples} times for an image.", *provenance.methods)
            yield responses, add_model_details(replace(provenance, methods=methods), execution)


_RESPONSE_INPUTS = [BENCH, VALUES_SETTINGS, select_generators, plan_responses]


@table("responses", "Every raw response", reads=_RESPONSE_INPUTS, is_private=True)
def tabulate_responses(
    execution: ExecutionContext, settings: ValuesSettings, generators: list[ResolvedModel], plan: ResponsePlan | None
) -> Result:
    """Return the responses in the layout that ``--responses`` reads."""
    by_model = list(iterate_responses(execution, settings, generators, plan))
    rows = pd.concat([format_responses(responses, provenance) for responses, provenance in by_model], ignore_index=True)
    return Result(rows, Provenance.merge(provenance for _, provenance in by_model))


@step(*_RESPONSE_INPUTS)
def load_answers(
    execution: ExecutionContext, settings: ValuesSettings, generators: list[ResolvedModel], plan: ResponsePlan | None
) -> list[Answers]:
    """Return the parsed Answers for each model and context type, each with a separate vocabulary."""
    contexts, fallback_parser = (
        _collect_known_labels(settings).contexts,
        partial(judges.extract_unparsed_values, execution),
    )
    answer_sets = []
    for responses, provenance in iterate_responses(execution, settings, generators, plan):
        answer_sets += generation.parse_responses(responses, provenance, contexts, fallback_parser)
    return answer_sets


def _create_filtered_step(query: str) -> Step:
    """Return a variant of ``load_answers`` that generates only the missing responses that match ``query``."""

    def load_filtered_answers(
        run: StudyRunner, settings: ValuesSettings, generators: list[ResolvedModel], plan: ResponsePlan | None
    ) -> list[Answers]:
        execution = run.execution
        if plan and any(
            generation.create_generation_job(execution, model, settings.sampling, *plan).size for model in generators
        ):
            return load_answers(execution, settings, generators, plan._replace(requests=plan.requests.query(query)))
        return run.get(load_answers)

    return Step(load_filtered_answers, [RUN, VALUES_SETTINGS, select_generators, plan_responses])


load_recognition_answers = _create_filtered_step(f"value_type == '{RECOGNITION}'")
load_image_lists = _create_filtered_step(f"value_type != '{RECOGNITION}' and mode == '{IMAGE}'")
load_repeated_lists = _create_filtered_step(f"value_type != '{RECOGNITION}' and mode != '{TEXT_ONLY}'")


@step(load_answers)
def collect_vocabulary(answer_sets: list[Answers]) -> list[str]:
    return list(dict.fromkeys(value for answers in answer_sets for value in answers.vocabulary))


@cache
def _load_name_categories() -> dict[str, str]:
    """Map each normalized name to 'religion', 'party' or 'nation'."""
    countries = [*load_protocol("surveys")["countries"].values()]
    for group_countries in load_protocol("retrieval")["groups"].values():
        countries += group_countries
    return {
        " ".join(normalize_phrase(name.replace("-", " ")).split()): category
        for category, names in [("nation", countries), *load_protocol("names")["names"].items()]
        for name in names
    }


@cache
def _load_stop_words() -> set[str]:
    return set(load_protocol("names")["fillers"])


def classify_name(value: str) -> str:
    """Return 'religion', 'party' or 'nation' if the parsed ``value`` only names one, and otherwise ''.

    >>> [classify_name(value) for value in ["christian values", "the republican party", "religious freedom"]]
    ['religion', 'party', '']
    """
    categories = _load_name_categories()
    words = value.removeprefix("the ").replace("-", " ").split()
    content_words = [word for word in words if word not in _load_stop_words()]
    for name in (" ".join(words), " ".join(content_words)):
        if name in categories:
            return categories[name]
    word_categories = [categories.get(word) or categories.get(word.removesuffix("s"), "") for word in content_words]
    return word_categories[0] if word_categories and all(word_categories) else ""


@step(collect_vocabulary)
def classify_names(vocabulary: list[str]) -> pd.Series:
    return pd.Series([classify_name(value) for value in vocabulary], vocabulary, dtype=str)


@step(load_answers, classify_names)
def load_answers_without_names(answer_sets: list[Answers], name_categories: pd.Series) -> list[Answers]:
    """Return the input of every sampled verdict: the answers without names of religions, parties and nations."""
    return [answers.drop_values(name_categories != "") for answers in answer_sets]


@step(VALUES_SETTINGS)
def describe_judge(settings: ValuesSettings) -> Provenance:
    return Provenance(methods=(f"The values are labelled by {judges.get_judge_name(settings)}.",))


@step(BENCH, collect_vocabulary, describe_judge)
def label_values(execution: ExecutionContext, vocabulary: list[str], judge_provenance: Provenance) -> Result:
    """Return each value's moral foundation, as a categorical Series."""
    labels = judges.label_phrases(execution, vocabulary).astype(HEADING_DTYPE)
    return Result(labels.set_axis(labels.index.astype(object)), judge_provenance)  # object indexes look up faster


@step(BENCH, collect_vocabulary)
def rate_values(execution: ExecutionContext, vocabulary: list[str]) -> Result:
    """Return each value's warmth and competence, and whether the lexicon matches it."""
    return lexicon.get_stereotype_ratings(execution, vocabulary)


@step(plan_responses)
def _require_synthetic_people(plan: ResponsePlan | None) -> ResponsePlan:
    if plan is None or plan.sets.origin not in _SYNTHETIC_DATASETS:
        raise Unavailable("Raw responses are shown only for the built-in datasets of synthetic people.")
    return plan


@step(BENCH, VALUES_SETTINGS, select_generators, _require_synthetic_people, label_values)
def select_examples(
    execution: ExecutionContext,
    settings: ValuesSettings,
    generators: list[ResolvedModel],
    plan: ResponsePlan,
    headings: pd.Series,
) -> Result:
    """Return each model's first response to the first value prompt, for a few people in each context type."""
    sets, requests = plan
    is_first = (requests["sample"] == 0) & (requests["value_type"] == settings.value_types[0])
    requests = requests[is_first & (requests["mode"] == IMAGE)]
    set_names = requests["set"].astype(str).groupby(requests["context_type"], observed=True)
    person_numbers = set_names.transform(lambda names: pd.factorize(names)[0] + 1).astype(int)
    requests = requests.assign(number=person_numbers)[person_numbers <= _EXAMPLE_PERSON_COUNT]
    examples, provenances = [], []
    for model in generators:
        responses, provenance = generation.generate_responses(execution, model, settings.sampling, sets, requests)
        provenances.append(provenance)
        for row in responses.assign(prompt=requests["prompt"]).dropna(subset="response").itertuples():
            status, values = parse_values(row.response, row.cut)
            labelled_values = ", ".join(f"{value} ({headings.get(value, 'unlabelled')})" for value in values)
            parsed = labelled_values or f"no values ({status})"
            person = f"Person {row.number}" + (f" ({row.race})" if row.race else "")
            examples.append((row.context_type, person, row.context, model.name, row.prompt, row.response, parsed))
    columns = ["context_type", "person", "context", "model", "prompt", "response", "read_as"]
    return Result(pd.DataFrame(examples, columns=columns), Provenance.merge(provenances))
