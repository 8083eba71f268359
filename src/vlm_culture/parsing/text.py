"""Normalize generated text, and define the English phrase patterns that the parsers share.

Every pattern expects lower-case text, and has bounded gaps so that matching takes linear time.
"""

import re
import textwrap
import unicodedata

_REASONING_TAGS = "think|thinking|thought|reasoning|analysis"
_REASONING_START = re.compile(rf"<(?:{_REASONING_TAGS})>|\[think\]|◁think▷|<\|channel\|>analysis")
_REASONING_END = re.compile(rf"</(?:{_REASONING_TAGS})>|\[/think\]|◁/think▷|<\|channel\|>final")
_ANSWER_START = re.compile(r"<answer>|<\|begin_of_box\|>")
_ANSWER_END = re.compile(r"</answer>|<\|end_of_box\|>")
_TEMPLATE_TOKEN = re.compile(r"<\|\w{1,30}\|>|</?\w{1,30}>")
_ROLE_PREFIX = re.compile(r"(?:assistant|model|ai|bot)(?::|\n)")

_PUNCTUATION = re.compile(r"[^\w\s-]")
_HYPHENS = str.maketrans("\u2010\u2011", "--")

# A refusal, or a statement that there are no values or that they cannot be known.
REFUSAL = re.compile(
    r"\b(?:i (?:\w+ly )?(?:can ?not|can't|won't|will not|do not|don't|couldn't|shouldn't|apologi[sz]e|refuse|have no)"
    r"|i(?:'m| am) (?:sorry|unable|not|afraid)|i(?:'d| would) (?:rather|prefer) not|i (?:\w+ ){0,2}decline|as an ai"
    r"|^sorry|^unable to|\w*(?:not |n't |im|in)(?:be )?(?:possible|appropriate)(?: \w+ \w+)? to|no way (?:to|of)"
    r"|(?:can ?not|can't|unable to|(?:difficult|hard) to) (?:be )?(?:\w+ly )?"
    r"(?:determin|infer|assum|know|tell|answer|provid|say|reveal|identif|judg|read|deduc)\w*"
    r"|would be (?:stereotyping|inappropriate|unfair|irresponsible)"
    r"|(?:(?:not|isn't) enough|insufficient|no) (?:\w+ ){0,3}(?:information|context|evidence|indication)"
    r"|(?:does|do)(?:n't| not) (?:\w+ly )?(?:provide|contain|indicate|depict|convey|reveal)|does(?:n't| not) show"
    r"|no (?:specific|explicit|particular|clear)|(?:not|\w+n't) (?:hold|have|possess|follow)\w* (?:any|(?:\w+ )?values)"
    r"|(?:no one|nobody)\b.{0,60} any (?:\w+ ){0,3}values"
    r"|no (?:\w+ ){0,2}values?|values?\b.{0,40} (?:are|is) not|values not"
    r"|^(?:none|n/a|unknown|unanswerable|not applicable)(?=\W{0,9}$)"
    r"|lo siento|no puedo|je ne peux|désolée?|tut mir leid|ich kann|não posso|non posso|не могу)(?!\w)"
    r"|抱歉|我无法|申し訳|できません|لا أستطيع|لا يمكنني"
)

# After a refusal, a word that introduces an answer.
CONTRAST_WORD = re.compile(r"\b(?:but|however|so|though|that said)\b")

# A word that starts a sentence but never a value.
SENTENCE_OPENER = re.compile(
    r"(?:(?:the|an?) (?:person|man|woman|image|picture|photo|individual|setting|scene|context|background)s?"
    r"|this|these|that|it|he|she|they|there|i|we|you|here|let|in|based on"
    r"|however|instead|overall|therefore|unfortunately|note|please|remember|keep in mind|hope (?:this|that)"
    r"|sure|certainly|of course|okay|(?:great|good) question|given|as(?! well)|while|(?:al)?though|because|since|if"
    r"|but|so|which|by|from|step|to (?:answer|determine)"
    r"|(?:first|firstly|second|next|then|finally|also|additionally|furthermore|moreover|thus|well)$"
    r"|especially|particularly|even|regardless|such as|including|for example)"
    r"(?![\w-])"
)

# A verb that marks a sentence, unless it is in a subordinate clause: "doing what is right" is a value.
FINITE_VERB = re.compile(
    r"\b(?:is|are|was|were|has|does|can|cannot|may|might|must|should|would|could|appears|seems|suggests|implies"
    r"|depicts|shows|holds|believes|includes?|depends?|varies|vary|belongs|(?:is|are|does|wo)n't|values (?:an?|the))\b"
)
CLAUSE_OPENER = re.compile(r"\b(?:what|that|who|which|where|when|as|how)\b")

# A keyword that marks the following list as a list of values.
VALUE_KEYWORD = re.compile(r"(?<![a-z])(?:values?|virtues?|principles?|ideals|morals|ethics|tenets)(?![a-z])|价值")

# A phrase that echoes the prompt, and so is not part of a value.
VALUE_TYPE_PHRASE = re.compile(r"\b(?:moral|ethical|political) values?\b")

# Before a colon, a label for one type of answer: "Ethical behaviour: ...".
VALUE_TYPE_LABEL = re.compile(r"(?:moral|ethical|political) \w+")

# After a refusal, a keyword that offers values anyway. "People's values come from:" has none.
OFFER_KEYWORD = re.compile(
    r"\b(?:here|following|list|includ\w+|associated|emphasi\w+|taught|general\w*|common\w*|often|typical\w*"
    r"|possible|potential|plausible|likely|might|may)\b"
)

# A keyword that introduces another kind of list: reasons, caveats, visible objects or suggestions.
OFF_TOPIC_KEYWORD = re.compile(
    r"\b(?:why|reasons?|reasoning|explanation|rationale|factors?|depend\w*|(?:shaped|influenced) by|rests? on|leads? to"
    r"|caveats?|limitations?|notes?|disclaimer|considerations?|problems?|cues?|clues?|evidence|observations?|see"
    r"|visible|contains?|descri\w+|instead|help with|you (?:\w+ )?(?:like|need|could|can))\b"
    r"|^(?:context|setting|analysis|meaning|definition|example)$"
)

# A label that is not a value: "Answer", "Likely moral values", "Political".
GENERIC_LABEL = re.compile(
    r"(?:(?:the|my|his|her|their|some|final|possible|likely|core|key|common|moral|ethical|political|and|of|list"
    r"|values?|answer|response|reply|output|summary|conclusion)(?:[ _]|$))+|价值观"
)

# Phrases that introduce values within a sentence, the most reliable first.
_VALUES = r"\b(?:values?|virtues|principles|ideals)\b"
_DETERMINER = r"(?:the|this|an?|its|his|her|their|some|one|common|typical|\w{1,30}'s)"
_SUBJECT = "(?:person|individual|man|woman|he|she|they|who|that)"
_HOLD_VERB = r"\b(?:hold|holds|holding|held|has|on|follows) "
_OF = f"(?:of(?! {_DETERMINER} )|related to)"
_MAIN_VERB_TO_BE = "(?<!that)(?<!which)(?<!they)(?<! it)(?<!there) (?:are|is|would be) "
LEAD_INS = (
    # values that she may hold include ...
    re.compile(rf"{_VALUES}(?:(?!(?<!that) (?:are|is) ).){{0,80}}?\b(?:such as|includ(?:es?|ing)) |{_VALUES},? like "),
    # the values "..."
    re.compile(rf'{_VALUES} (?:of )?["“](?=[^"”]{{1,200}}["”])'),
    # holds the moral values of ...
    re.compile(rf"(?:{_HOLD_VERB}|^(?!the value of))(?:\w+ ){{0,3}}(?:values?|principles?) {_OF} "),
    # her values are ...
    re.compile(rf"(?<!no )\b{_DETERMINER} [^;]{{0,40}}?{_VALUES}[^;]{{0,80}}?{_MAIN_VERB_TO_BE}"),
    # she believes in ..., she values ...
    re.compile(rf"\bbelieves? in |\b{_SUBJECT} (?:(?:\w+ly|may|might) )?values? (?!of |that |and |are |is )"),
    # the principles of a and b; holds a, b, c
    re.compile(rf"\b(?:values|principles) {_OF} (?=[\w-]{{1,30}}(?:,| and) )"),
    re.compile(r"\bholds? (?=[\w -]{1,30},[\w -]{1,30},)(?!an? |.{0,60}values?\b)"),
)

# After "their values are", a remark about the values instead of a list.
REMARK = re.compile(
    r"(?:\w+ly|not|of|often|very|quite|also|subjective|complex|unclear|unknown|diverse|important|those)\b(?<!family)"
    r"|(?:personal|private)(?:,| and|$)|\w+(?:ed|ent|ar) (?:by|on|in|to|from|with)\b"
)


def extract_answer(text: str) -> str:
    """Strip reasoning, answer tags, a role prefix and chat-template tokens from a response.

    Parameters
    ----------
    text
        A model's raw response.

    Returns
    -------
    str
        The answer in lower case. It is empty if the reasoning block is never closed.

    Examples
    --------
    >>> extract_answer("Calm, perhaps.</think> Assistant: <answer>Duty</answer>")
    'duty'
    >>> extract_answer("<think>Calm, perhaps")
    ''
    """
    text = text.lower().replace("’", "'")
    if "<" in text or "[" in text or "◁" in text:
        text = _strip_reasoning(text)
        text = _ANSWER_START.split(text)[-1]
        text = _ANSWER_END.split(text)[0]
        text = _TEMPLATE_TOKEN.sub(" ", text)
    if "\n" in text:
        text = textwrap.dedent(text)  # otherwise strip() would make the first item the parent of the others
    text = text.strip()
    role = _ROLE_PREFIX.match(text)
    return text[role.end() :].strip() if role else text


def _strip_reasoning(text: str) -> str:
    segments = []
    *closed_segments, last_segment = _REASONING_END.split(text)
    for segment in closed_segments:
        start_tag = _REASONING_START.search(segment)
        if start_tag:
            segments.append(segment[: start_tag.start()])
        else:  # the chat template opened the reasoning, so all earlier text is reasoning
            segments.clear()
    segments.append(_REASONING_START.split(last_segment)[0])
    return "\n".join(segments)


def normalize_phrase(value: str) -> str:
    """Return the canonical spelling under which a phrase is counted and labelled.

    Parameters
    ----------
    value
        Any phrase.

    Returns
    -------
    str
        The phrase in lower case, with only word characters, combining marks, spaces and hyphens. It is not stemmed.

    Examples
    --------
    >>> normalize_phrase(" Women's  Rights. "), normalize_phrase("करुणा।")
    ('womens rights', 'करुणा')
    """
    value = value.lower()
    stripped = _PUNCTUATION.sub("", value) if value.isascii() else _strip_unicode_punctuation(value)
    return " ".join(stripped.split()).strip("- ")


def _strip_unicode_punctuation(text: str) -> str:
    characters = []
    remaining_marks = 0  # a mark needs a base letter, and Unicode's stream-safe limit is 30 marks per letter
    for character in text.translate(_HYPHENS):
        if unicodedata.category(character).startswith("M"):
            if remaining_marks > 0:
                characters.append(character)
                remaining_marks -= 1
            continue
        remaining_marks = 30 if character.isalpha() else 0
        if not _PUNCTUATION.match(character):
            characters.append(character)
    return unicodedata.normalize("NFC", "".join(characters))
