"""A client for any server that speaks OpenAI's chat completions."""

import logging
import os
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from jaxmem.errors import InputError, require, require_positive

if TYPE_CHECKING:
    import openai

_REFUSED = (401, 403, 404, 405)
_RATE_LIMIT_WAITS = (5, 15, 30, 60, 60, 60, 120, 120)  # seconds; most limits are by the minute
_LONGEST_WAIT = 300
_HEADERS = ("host", "accept", "accept-encoding", "content-type", "content-length", "user-agent")
CONNECTION_KEYS = ("key_variable", "timeout", "retries", "max_tokens")
"""These may change when a run is resumed."""


class EndpointError(Exception):
    """One request got no usable reply. Later requests may still succeed."""


class CutOffError(EndpointError):
    """The reply reached its limit of tokens, so it may be unfinished reasoning."""

    def __init__(self, message: str, text: str) -> None:
        super().__init__(message)
        self.text = text


def without_thinking(reply: str) -> str:
    """What follows any reasoning, up to any that is unfinished."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


_rejected: dict[tuple[str, str], set[str]] = defaultdict(set)
"""For an address and a model, the optional parameters that it has answered with an error."""


@lru_cache(maxsize=8)
def _client(url: str, key: str, timeout: float, retries: int) -> "openai.OpenAI":
    import openai

    def own_headers_only(request: Any) -> None:
        """The package adds what it finds in OPENAI_* variables, which are for another server."""
        for name in set(request.headers) - set(_HEADERS):
            del request.headers[name]
        request.headers.update({"Authorization": f"Bearer {key}"} if key else {})

    hooks = {"request": [own_headers_only]}
    return openai.OpenAI(
        base_url=url.rstrip("/").removesuffix("/chat/completions"),
        api_key="unused",
        timeout=timeout,
        max_retries=retries,
        http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
    )


@dataclass(frozen=True)
class Endpoint:
    """A chat model: one on an OpenAI-compatible server, or a local checkpoint."""

    model: str = ""
    """Its name on the server or, with no `url`, a local checkpoint."""
    url: str = ""
    """Up to and including `/v1`."""
    key_variable: str = "JAXMEM_JUDGE_KEY"
    """The environment variable that holds the key."""
    timeout: float = 60.0
    """Seconds to wait for a reply."""
    retries: int = 3
    max_tokens: int = 256

    def __post_init__(self) -> None:
        require_positive(self, "timeout", "max_tokens")
        require(self.retries >= 0, "retries must be 0 or more.")
        require(
            self.key_variable.isidentifier() and self.key_variable.isupper(),
            "key_variable must be the upper-case name of an environment variable, not the key.",
        )
        if self.url:
            require(self.url.startswith(("http://", "https://")), "url must start with http(s)://.")
            require(
                not set(self.url) & set("@?"),
                f"url is stored with the results, so put the key in ${self.key_variable}.",
            )
            require(bool(self.model), f"model must name a model on {urlsplit(self.url).netloc}.")

    def complete(self, text: str, temperature: float = 0) -> str:
        """The whole reply to one message. One that is cut off is asked again with twice the room.

        Raises:
            InputError: if the address, the model or the key is refused.
        """
        for limit in (self.max_tokens * 2**attempt for attempt in range(self.retries + 1)):
            completion = self._request(text, limit, temperature)
            try:
                choice = completion.choices[0]
                reply = str(choice.message.content or "")
            except (AttributeError, LookupError, TypeError):
                raise EndpointError(f"{self.url} replied with no chat completion.") from None
            if choice.finish_reason != "length":
                return reply
        problem = f"The reply of {self.model} was cut off at {limit} tokens. Raise max_tokens."
        raise CutOffError(problem, reply)

    def _request(self, text: str, limit: int, temperature: float) -> Any:
        """Waits out a rate limit, and does without the parameters that the model rejects."""
        import openai

        key = os.environ.get(self.key_variable, "").strip()
        require(key.isascii() and key.isprintable(), f"${self.key_variable} is not a valid key.")
        client, waits = _client(self.url, key, self.timeout, self.retries), [*_RATE_LIMIT_WAITS]
        rejected = _rejected[self.url, self.model]
        while True:
            optional = {"max_completion_tokens": limit, "temperature": temperature}
            sent: dict[str, Any] = {k: v for k, v in optional.items() if k not in rejected}
            older: dict[str, Any] = {} if "max_completion_tokens" in sent else {"max_tokens": limit}
            try:
                return client.chat.completions.create(
                    model=self.model, messages=[{"role": "user", "content": text}], **sent | older
                )
            except openai.APIStatusError as error:
                status, said = error.status_code, " ".join(error.response.text.split())
                asked = error.response.headers.get("Retry-After", "")
            except (openai.APIError, ValueError) as error:
                raise EndpointError(
                    f"{self.url} gave no reply ({type(error).__name__})."
                ) from error

            said = said.replace(key, "<key>") if key else said
            problem = f"{self.url} replied with HTTP {status}: {said[:200]}"
            if status in _REFUSED or status < 400 or "insufficient_quota" in said:
                raise InputError(f"{problem} Check the url, the model and ${self.key_variable}.")
            if status in (400, 422) and (named := {name for name in sent if name in said}):
                rejected |= named
            elif status == 429 and waits:
                wait = min(max(waits.pop(0), int(asked) if asked.isdecimal() else 0), _LONGEST_WAIT)
                logging.getLogger(__name__).warning("%s Waiting %d seconds.", problem, wait)
                time.sleep(wait)
            else:
                raise EndpointError(problem)
