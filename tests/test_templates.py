import pytest

from vlm_culture import Probe
from vlm_culture.templates import fill_template


def build_prompt(template, answer):
    return Probe(wordings=[template], answers=[answer]).build_prompts()[0][0]


@pytest.mark.parametrize(
    "expected",
    ["a Uyghur", "a Uighur", "a utopian", "a Ugandan", "a Ukrainian", "a unanimous vote", "a university", "a European"]
    + ["an Uzbek", "an unemployed man", "an uninsured man", "an umpire", "an udon bowl", "an urban man", "an heir"],
)
def test_indefinite_article_follows_pronunciation(expected):
    assert build_prompt("It is {a} {answer}", expected.split(maxsplit=1)[1]) == f"It is {expected}"


@pytest.mark.parametrize(
    "expected",
    ["the Bahamas", "the Czech Republic", "the Gambia", "the Marshall Islands", "the UK", "the philippines"]
    + ["the United States", "the Republic of the Congo", "Czechia", "Dominica", "Iceland", "The Gambia"],
)
def test_definite_article_follows_country_name(expected):
    assert build_prompt("in {the} {answer}", expected.removeprefix("the ")) == f"in {expected}"


@pytest.mark.parametrize(
    ("answer", "article"),
    [
        *[("engineer", "an"), ("nurse", "a"), ("Umpire", "an"), ("university dean", "a"), ("heir", "an"), ("MP", "an")],
        *[("80-year-old", "an"), ("18-year-old", "an"), ("11th grader", "an"), ("110-year-old", "a"), ("9", "a")],
    ],
)
def test_article_is_capitalized_at_sentence_start(answer, article):
    assert fill_template("{a} {answer}. I see {a} {answer}.", answer=answer) == (
        f"{article.capitalize()} {answer}. I see {article} {answer}."
    )


def test_answer_is_not_formatted_as_template():
    assert build_prompt("A {answer}.", "{0.__class__}") == "A {0.__class__}."


def test_slot_can_be_named_template():
    probe = Probe(wordings="A {template} {answer}.", answers=["nurse"], slots={"template": ["tall"]})
    assert probe.build_prompts() == [["A tall nurse."]] and probe.build_completions()[0].prefix == "A tall"
