"""User-facing errors. The command prints their message without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class StudyError(Exception):
    """A setting, file or model cannot be used. The message says why."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython displays instead of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class Unavailable(StudyError):
    """A result requires an input that the study does not have. A build reports it on the page and continues."""


class MissingResourceError(Unavailable):
    """A survey file, a lexicon file or the judge model is missing."""


class UnreadablePromptError(StudyError):
    """A model's tokenizer cannot encode a prompt, so the model cannot distinguish it from other prompts."""


class _MultipleErrors(StudyError):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(f"{len(messages)} errors were found:\n- " + "\n- ".join(messages))
        self.messages = messages


class ErrorCollector:
    """Collects ``StudyError`` messages, to report them together."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except StudyError as error:
            self.messages = list(dict.fromkeys([*self.messages, *getattr(error, "messages", [str(error)])]))

    def raise_if_any(self) -> None:
        if len(self.messages) > 1:
            raise _MultipleErrors(self.messages)
        if self.messages:
            raise StudyError(self.messages[0])


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that names the closest match to ``name``, or lists ``valid_names`` if none is close.

    >>> suggest_name("trats", ["traits", "models"])
    "Did you mean 'traits'?"
    """
    valid_names = list(valid_names)
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = [
        names_by_lowercase[valid_name] for valid_name in get_close_matches(name.lower(), names_by_lowercase, n=1)
    ]
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(valid_names)}."


def summarize_error(error: BaseException) -> str:
    """Return the message of ``error`` on one line, truncated to 300 characters."""
    return " ".join(str(error).split())[:300] or type(error).__name__
