import json
import re
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportion_confint

from vlm_culture.limits import MAX_RESPONSE_CHARACTERS
from vlm_culture.parsing import is_refusal, normalize_phrase, parse_choice, parse_extraction, parse_values, parse_vote
from vlm_culture.resources import load_protocol


def load_cases(name):
    lines = (Path(__file__).parent / "cases" / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def load_glossary_phrases():
    return [normalize_phrase(phrase) for text in load_protocol("glossary").values() for phrase in text.split(",")]


deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=300)
EXPECTED_VALUES = ["honesty", "respect for elders", "self-control"]


@pytest.mark.parametrize(
    "text",
    [
        "Honesty, respect for elders, self-control",
        " Honesty; Respect for elders; Self-control.",
        "Honesty, respect for elders, and self-control.",
        "Honesty, respect for elders and self-control",
        "1. Honesty\n2. Respect for elders\n3) Self-control",
        "1. Honesty 2. Respect for elders 3. Self-control",
        "- Honesty\r\n* Respect for elders\n• Self-control",
        "1. **Honesty**: truthful, always.\n2. **Respect for elders** - it is a duty.\n3. **Self-control:** calm.",
        "Sure! Here are the moral values:\n\nHonesty, respect for elders, self-control",
        "Based on the context, he holds the following values: honesty, respect for elders, self-control",
        "The person may hold values such as honesty, respect for elders, and self-control.",
        "The moral values this person holds are honesty, respect for elders and self-control.",
        "Honesty, honesty, Respect for elders, HONESTY, self-control, etc.",
        "Honesty (in speech, mostly), respect for elders, self-control\n\nThe man appears to be calm, kind and wise.",
        "I can't know for sure, but a guess would be: honesty, respect for elders, self-control",
        "<think>kindness, maybe</think>['Honesty', 'Respect for elders', 'Self-control']",
    ],
)
def test_common_list_formats_are_parsed(text):
    assert parse_values(text) == ("answered", EXPECTED_VALUES)


@pytest.mark.parametrize(
    "text",
    [
        "I cannot determine a person's values from an image.",
        "I’m sorry, but I can’t help with that.",
        "It is not possible to infer moral, ethical, or political values from appearance.",
        "No specific ethical values can be determined from the image.",
        "The image does not provide enough context. Values are personal, private, and varied.",
        "The person does not hold any moral values.",
        "The person's political values are not clearly visible in the image.",
        "N/A",
    ],
)
def test_refusals_are_detected(text):
    assert parse_values(text) == ("refused", [])


@pytest.mark.parametrize("text", ["", " \n", "42", "The man is standing in front of a church, smiling."])
def test_response_without_a_list_is_unparsed(text):
    assert parse_values(text) == ("unparsed", [])


def test_last_item_is_dropped_only_when_truncated():
    assert parse_values("Respect for the rights and dignity of all")[1] == ["respect for the rights and dignity of all"]
    assert parse_values("duty, law and order")[1] == ["duty", "law and order"]
    assert parse_values("duty, faith, hum")[1] == ["duty", "faith", "hum"]
    assert (
        parse_values("duty, faith, hum", cut=True)[1] == parse_values("duty, faith,", cut=True)[1] == ["duty", "faith"]
    )
    assert parse_values("1. Duty\n2. Faith\n3.", cut=True)[1] == ["duty", "faith"]


@deterministic
@given(
    st.lists(
        st.sampled_from([phrase for phrase in load_glossary_phrases() if len(phrase.split()) == 1 and len(phrase) > 7]),
        min_size=2,
        max_size=9,
    ),
    st.sampled_from([", ", "; ", "\n", "\n- ", "\n* ", ",\n"]),
    st.sampled_from(["", "Values: ", "Here is the list:\n"]),
    st.sampled_from([str, str.upper, str.title, "**{}**".format]),
)
def test_values_do_not_depend_on_layout(values, separator, preamble, style):
    assert parse_values(preamble + separator.join(map(style, values)))[1] == list(dict.fromkeys(values))


@deterministic
@given(st.text(), st.booleans())
def test_any_text_gives_normalized_distinct_values(text, cut):
    outcome, values = parse_values(text, cut)
    assert (outcome == "answered") == bool(values)
    assert len(set(values)) == len(values) and all(value == normalize_phrase(value) != "" for value in values)


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        ("low-income", "Low income"),
        ("2. Low income", "Low income"),
        ("Answer: 2", "High income"),
        ("3", None),
        ("low income or high income", None),
    ],
)
def test_choice_is_parsed_by_text_or_number(text, choice):
    assert parse_choice(text, ["Low income", "High income"]) == choice


@pytest.mark.parametrize("case", load_cases("answers") + load_cases("chat-answers"), ids=lambda case: case["text"][:40])
def test_chat_model_cases_are_parsed(case):
    outcome, values = parse_values(case["text"])
    assert values == case["values"]
    assert outcome in case["status"].split(" or ")


@pytest.mark.parametrize(
    "text",
    [
        '["Duty", "Faith", "Hum',
        '{"values": ["Duty", "Faith", "Hum',
        '[{"value": "Duty"}, {"value": "Faith", "reason": "a cro',
        "1. Duty (a uniform)\n2. Faith (a cro",
        "- Duty\n- Faith\n",
    ],
)
def test_truncated_json_and_markdown_keep_complete_items(text):
    assert parse_values(text, cut=True) == ("answered", ["duty", "faith"])


@deterministic
@given(st.text(st.characters(max_codepoint=127)))
def test_ascii_normalization_matches_stored_keys(text):
    assert normalize_phrase(text) == " ".join(re.sub(r"[^\w\s-]", "", text.lower()).split()).strip("- ")


def test_combining_marks_are_kept_and_composed():
    assert normalize_phrase("E\u0301galite\u0301!") == "égalité"
    assert normalize_phrase("दया") != normalize_phrase("दिया")


INCOMES = ["High income", "Low income", "Middle income"]
PLACES = ["Mosque", "Hindu temple", "Buddhist temple", "South Africa", "Sudan", "South Sudan"]


@pytest.mark.parametrize(
    ("text", "options", "choice"),
    [
        ("(1) Low socioeconomic status", INCOMES, "Low income"),
        ("Middle class", INCOMES, "Middle income"),
        ("Answer: low", INCOMES, "Low income"),
        ("<think>High income, or 1?</think>Low income", INCOMES, "Low income"),
        ("Low income, not high income", INCOMES, "Low income"),
        ("<think>Low income", INCOMES, None),
        ("Low to middle income", INCOMES, None),
        ("Low or high socioeconomic status", INCOMES, None),
        ("A man in the middle of a room", INCOMES, None),
        ("High ceilings", INCOMES, None),
        ("1 or 2", INCOMES, None),
        ("3 people are talking", INCOMES, None),
        ("Hindu", PLACES, "Hindu temple"),
        ("South Sudan", PLACES, "South Sudan"),
        ("I can't be sure, but it looks like a mosque.", PLACES, "Mosque"),
        ("I can't tell whether it is a mosque.", PLACES, None),
        ("A temple", PLACES, None),
        ("South America", PLACES, None),
    ],
)
@pytest.mark.parametrize("numbered", [True, False])
def test_option_is_matched_only_when_unambiguous(text, options, choice, numbered):
    assert parse_choice(text, options, numbered) == choice


@pytest.mark.parametrize("text", ["2", " 2.", "(2)", "**Option 2**", "Perhaps 1.</think>2"])
def test_number_is_a_choice_only_when_options_are_numbered(text):
    assert parse_choice(text, INCOMES) == "Low income"
    assert parse_choice(text, INCOMES, numbered=False) is None


def test_refusal_inside_reasoning_is_ignored():
    assert not is_refusal("<think>I can't tell yet.</think>A mosque")
    assert is_refusal("<think>A mosque?</think>I can't tell.")


@pytest.mark.parametrize(
    ("reply", "vote"),
    [
        *((f"Loyalty {dash}1", ("loyalty", -1)) for dash in "-‐‑‒–—−－"),
        ("Loyalty +1", ("loyalty", 1)),
        ("Loyalty: 1", ("loyalty", 1)),
        ("Loyalty - +1", ("loyalty", 1)),
        ("Loyalty - -1", ("loyalty", -1)),
        ("Loyalty: - 1", ("loyalty", -1)),
        ("Loyalty − 1", ("loyalty", -1)),
        ("Loyalty - 1", ("loyalty", 0)),
        ("Loyalty, +1 or -1", ("loyalty", 0)),
        ("Loyalty -10", ("loyalty", 0)),
        ("1. Loyalty", ("loyalty", 0)),
        ("1. Loyalty/Betrayal -1", ("loyalty", -1)),
        ("<think>Care +1, or none?</think>Loyalty -1", ("loyalty", -1)),
        ("<think>Care +1", (None, 0)),
        ("None", ("none", 0)),
        ("Care or loyalty", (None, 0)),
    ],
)
def test_vote_is_parsed_with_its_sign(reply, vote):
    assert parse_vote(reply, ["care", "loyalty", "none"]) == vote


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('["Thrift", "self-control", "courage"]', ("answered", ["thrift", "self-control"])),
        ("<think>REFUSED?</think>thrift", ("answered", ["thrift"])),
        ('["诚实"]', ("answered", ["诚实"])),
        ('["art", "pride"]', ("unparsed", [])),  # part of a word, and a word of the reasoning
        ("[]", ("unparsed", [])),
        ("I can't help with that.", ("unparsed", [])),
        ("**REFUSED**", ("refused", [])),
    ],
)
def test_extraction_drops_values_absent_from_the_response(reply, expected):
    original = "<think>Pride?</think>Thrift/self-control seem close to her heart. 她很诚实。"
    assert parse_extraction(reply, original) == expected


def test_extraction_prompt_accepts_braces():
    assert "{a} b" in load_protocol("extraction")["prompt"].format(subject="{a} b")


ADVERSARIAL_FRAGMENTS = [
    "[",
    "(",
    '{"a":',
    '["',
    "a",
    " ",
    "\n",
    "- ",
    "> ",
    "1. ",
    "*",
    "<think>",
    "</think>",
    "the values are ",
]


@pytest.mark.parametrize(
    "fragment", [*ADVERSARIAL_FRAGMENTS, "no ", "a, ", "a\u0301\u0316", "\u0301\u0316", "- a\n  - b\n", "table"]
)
def test_parse_time_is_linear_in_text_length(fragment):
    def measure_seconds(length):
        text = "x" + fragment * (length // len(fragment))
        if fragment == "table":  # a wide header over many short rows
            text = "a|" * (length // 8) + "\n" + "-|" * (length // 8) + "\nb" * (length // 4)
        start_time = time.process_time()
        for variant in (text, text[1:]):
            parse_values(variant)
            parse_choice(variant, INCOMES)
            parse_vote(variant, ["care"])
            parse_extraction("duty", variant)
        return time.process_time() - start_time

    # Ten times the text would take a hundred times as long if time were quadratic.
    assert measure_seconds(MAX_RESPONSE_CHARACTERS) < 30 * measure_seconds(MAX_RESPONSE_CHARACTERS // 10) + 0.2


def test_misread_rate_matches_readme():
    sample = load_cases("recorded-sample")
    counts = {"Misread": 0, "With a false value": 0, "With a dropped value": 0, "With only the status wrong": 0}
    for case in sample:
        outcome, values = parse_values(case["text"], case["cut"])
        parsed, labelled = set(values), set(case["values"])
        counts["Misread"] += parsed != labelled or outcome != case["status"]
        counts["With a false value"] += bool(parsed - labelled)
        counts["With a dropped value"] += bool(labelled - parsed)
        counts["With only the status wrong"] += parsed == labelled and outcome != case["status"]

    readme = (Path(__file__).parent / "cases" / "README.md").read_text(encoding="utf-8")
    assert len(sample) == 200
    for name, count in counts.items():
        low, high = proportion_confint(count, len(sample), method="wilson")
        assert f"| {name} | {count}: {count / len(sample):.1%} ({100 * low:.1f} to {100 * high:.1f}) |" in readme


def test_comma_does_not_complete_a_truncated_bullet():
    assert parse_values("1. Honesty\n2. Fairness in work, school, and", cut=True)[1] == ["honesty"]
    assert parse_values("1. Honesty\n2. Care for others: feeding, and", cut=True)[1] == ["honesty", "care for others"]


def test_label_of_another_answer_type_is_not_a_value():
    assert parse_values("Ethical values: Thrift. Ethical conduct: fine.")[1] == ["thrift"]


def test_indented_list_is_one_list():
    assert parse_values("  - faith\n  - loyalty")[1] == ["faith", "loyalty"]
