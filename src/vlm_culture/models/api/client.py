"""The HTTP client: API keys, retries and error messages."""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from threading import Event
from typing import Any, cast
from urllib.parse import urlsplit

import openai
from tenacity import RetryCallState, Retrying, retry_if_exception

from vlm_culture import limits
from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.models.api import payloads
from vlm_culture.models.api.payloads import Completion, InvalidResponseError
from vlm_culture.models.protocols import Question
from vlm_culture.models.settings import Model, Sampling
from vlm_culture.progress import log

ERROR_RETRY_DELAYS = (1, 4, 15)  # seconds before each retry
RATE_LIMIT_RETRY_DELAYS = (2, 4, 8, 16, 30, 60, 60, 60, 60)  # quotas reset every minute
REASONING_TOKENS = 8_192
_MAX_RETRY_DELAY = 300
_RATE_LIMIT_STATUSES = (429, 503, 529)
_REQUEST_SPECIFIC_STATUSES = (200, 400, 413, 422, 500)  # 200 is an invalid response body
_OPENAI_HOST = "api.openai.com"
_DEFAULT_KEY_HOSTS = (_OPENAI_HOST, "localhost", "127.0.0.1", "::1")
_HINT_BY_STATUS = {
    400: "'request' can change or drop a field.",
    401: "Set 'api_key_env' to the name of the API key's environment variable.",
    404: "Check 'source', 'served_as' and 'api'.",
    422: "'request' can change or drop a field.",
}


class RequestError(Exception):
    """A request returned no completion. The message contains no API key, and follows the words "The server"."""

    def __init__(self, message: str, status: int | None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status  # None after a connection error or a timeout
        self.retry_after = retry_after

    @property
    def is_request_specific(self) -> bool:
        """Whether other requests may still succeed."""
        return self.status in _REQUEST_SPECIFIC_STATUSES

    @property
    def is_unreachable(self) -> bool:
        return self.status in (None, 401)

    @property
    def is_rate_limited(self) -> bool:
        return self.status in _RATE_LIMIT_STATUSES

    @property
    def is_retryable(self) -> bool:
        return self.status is None or self.status in (200, 408, 409, 429) or self.status >= 500


def get_api_key(entry: Model) -> str | None:
    """Return the key in ``entry.api_key_env``. The default, OPENAI_API_KEY, is only for OpenAI and localhost."""
    if entry.api_key_env and not os.environ.get(entry.api_key_env):
        raise StudyError(f"'{entry.label}' needs a key in the environment variable that its 'api_key_env' names.")
    if entry.api_key_env or urlsplit(entry.source).hostname in _DEFAULT_KEY_HOSTS:
        return os.environ.get(entry.api_key_env or "OPENAI_API_KEY", "").strip() or None
    return None


class Client:
    """A thread-safe client for one served model. Setting ``stop_event`` cancels its pending retries."""

    def __init__(self, entry: Model, timeout: float, *, retry_errors: bool = True) -> None:
        payloads.validate_chat_template(entry)
        self.entry = entry
        self.stop_event = Event()
        self._api_key = get_api_key(entry)
        self._error_delays = ERROR_RETRY_DELAYS if retry_errors else ()
        self._success_count = 0
        self._has_logged_rate_limit = False
        logging.getLogger("openai").setLevel(logging.WARNING)
        self._http = openai.OpenAI(
            base_url=entry.source, api_key=self._api_key or "none", max_retries=0, timeout=timeout
        )
        self._options: openai.RequestOptions = {"headers": self._build_headers()}

    def list_models(self) -> list[dict[str, Any]]:
        """Return the server's model list. It is empty if the endpoint is missing or rejects the API key."""
        try:
            listing: Any = self._http.with_options(timeout=20).get("models", cast_to=object, options=self._options)
            return [model for model in listing["data"] if isinstance(model["id"], str)]
        except openai.APIConnectionError as error:
            raise self._convert_error(error) from None
        except openai.APIStatusError, LookupError, TypeError, ValueError:
            return []

    def request_completion(self, question: Question, image: str | None, sampling: Sampling) -> Completion:
        """Send ``question`` with retries. If reasoning truncates the answer, resend it with a higher token limit."""
        completion = self._send_with_retry(question, image, sampling)
        if not completion.is_truncated_by_reasoning or payloads.get_token_limit_override(self.entry):
            return completion
        extended_sampling = sampling.model_copy(update={"max_new_tokens": sampling.max_new_tokens + REASONING_TOKENS})
        return self._send_with_retry(question, image, extended_sampling)

    def send_request(self, question: Question, image: str | None, sampling: Sampling) -> Completion:
        """Send ``question`` once, and raise RequestError if that fails."""
        request_body = payloads.build_request_body(self.entry, question, image, sampling)
        try:
            url = payloads.get_endpoint_url(self.entry)
            response_body = self._http.post(url, body=request_body, cast_to=object, options=self._options)
            completion = payloads.parse_response_body(self.entry.api, response_body)
        except openai.BadRequestError as error:
            if payloads.is_filter_error(error.body):
                return Completion(None)
            raise self._convert_error(error) from None
        except (openai.OpenAIError, InvalidResponseError, ValueError) as error:
            raise self._convert_error(error) from None
        if len(completion.text or "") > limits.MAX_RESPONSE_CHARACTERS:
            raise RequestError(f"returned more than {limits.MAX_RESPONSE_CHARACTERS:,} characters.", 200)
        self._success_count += 1
        return completion

    def redact_api_key(self, text: str) -> str:
        """Replace the API key, which servers echo in errors. A short placeholder key may be an ordinary word."""
        return text.replace(self._api_key, "[key]") if self._api_key and len(self._api_key) >= 8 else text

    def _build_headers(self) -> dict[str, str | openai.Omit]:
        """Return the overrides for each request's headers.

        The openai client fills its default headers from OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS.
        Only OpenAI receives those. Any other server receives a fixed set.
        """
        if urlsplit(self.entry.source).hostname == _OPENAI_HOST:
            return {}
        headers = {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": "vlm-culture",
            "Authorization": f"Bearer {self._http.api_key}",
        }
        omitted = {name: openai.Omit() for name in self._http.default_headers if name.title() not in headers}
        return {**omitted, **headers}

    def _send_with_retry(self, question: Question, image: str | None, sampling: Sampling) -> Completion:
        """Retry rate limits and other transient errors, each on its own schedule. Retry-After overrides a delay."""
        error_delays: Iterator[float] = iter(self._error_delays)
        rate_limit_delays: Iterator[float] = iter(RATE_LIMIT_RETRY_DELAYS)
        success_count = self._success_count

        def get_delay(state: RetryCallState) -> float:
            nonlocal success_count, rate_limit_delays
            if self._success_count > success_count:  # other requests succeed, so the quota is being reset
                success_count, rate_limit_delays = self._success_count, iter(RATE_LIMIT_RETRY_DELAYS)
            error = _get_error(state)
            delay = next(rate_limit_delays if error.is_rate_limited else error_delays, None)
            return math.inf if delay is None else error.retry_after or delay

        retrying = Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, RequestError) and error.is_retryable),
            wait=get_delay,
            stop=lambda state: state.upcoming_sleep > _MAX_RETRY_DELAY,
            before_sleep=self._wait_before_retry,
            sleep=lambda seconds: None,  # _wait_before_retry waits, because it can re-raise the attempt's error
            reraise=True,
        )
        return retrying(self.send_request, question, image, sampling)

    def _wait_before_retry(self, state: RetryCallState) -> None:
        error = _get_error(state)
        if error.is_rate_limited and not self._has_logged_rate_limit:
            self._has_logged_rate_limit = True
            log.warning(f"The server for '{self.entry.label}' is overloaded, or its quota is exhausted. Waiting.")
        if self.stop_event.wait(state.upcoming_sleep):
            raise error

    def _convert_error(self, error: Exception) -> RequestError:
        # The library's message omits a body that is not in OpenAI's format.
        text = f"{error.status_code} {error.response.text}" if isinstance(error, openai.APIStatusError) else str(error)
        detail = summarize_error(Exception(self.redact_api_key(text))).rstrip(".")
        if isinstance(error, openai.APIConnectionError):
            return RequestError(f"does not respond ({detail}).", None)
        if isinstance(error, openai.APIStatusError):
            message = f"failed: {detail}. {_HINT_BY_STATUS.get(error.status_code, '')}".strip()
            retry_after = math.inf if error.code == "insufficient_quota" else _parse_retry_after(error.response.headers)
            return RequestError(message, error.status_code, retry_after)
        if isinstance(error, InvalidResponseError):
            return RequestError(f"returned {detail}.", 200)
        return RequestError(f"returned invalid JSON ({detail}).", 200)


def _get_error(state: RetryCallState) -> RequestError:
    assert state.outcome is not None
    return cast("RequestError", state.outcome.exception())


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the Retry-After delay in seconds, if the header is a number."""
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if headers.get(name, "").replace(".", "", 1).isdecimal():
            return float(headers[name]) / units_per_second
    return None
