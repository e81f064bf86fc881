"""A client for any server that speaks OpenAI's chat completions."""

import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from jaxmem.errors import InputError, require, require_positive

_BUSY = (408, 409, 429, 500, 502, 503, 504)
_REFUSED = (401, 403, 404, 405)
_LONGEST_WAIT = 120  # seconds
CONNECTION_KEYS = ("key_variable", "timeout", "retries", "max_tokens")
"""These may change when a run is resumed."""


class EndpointError(Exception):
    """One request got no usable reply. Later requests may still succeed."""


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

    def complete(self, text: str, max_tokens: int, temperature: float = 0) -> str:
        """The reply to one message. A busy or silent server is asked again, after Retry-After.

        Raises:
            InputError: if the address, the model or the key is refused.
        """
        import requests
        from requests.adapters import HTTPAdapter, Retry

        key = os.environ.get(self.key_variable, "").strip()
        require(key.isascii() and key.isprintable(), f"${self.key_variable} is not a valid key.")
        retry = Retry(
            self.retries,
            allowed_methods=None,
            status_forcelist=_BUSY,
            backoff_factor=0.5,
            raise_on_status=False,
            retry_after_max=_LONGEST_WAIT,
        )
        body: dict[str, Any] = {
            "model": self.model,
            "messages": [{"role": "user", "content": text}],
        }
        try:
            with requests.Session() as session:
                for scheme in ("http://", "https://"):
                    session.mount(scheme, HTTPAdapter(max_retries=retry))
                response = session.post(
                    f"{self.url.rstrip('/').removesuffix('/chat/completions')}/chat/completions",
                    json=body | {"temperature": temperature, "max_tokens": max_tokens},
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                    timeout=self.timeout,
                    allow_redirects=False,
                )
        except requests.RequestException as error:
            raise EndpointError(f"{self.url} gave no reply ({type(error).__name__}).") from error

        said = " ".join((response.text.replace(key, "<key>") if key else response.text).split())
        problem = f"{self.url} replied with HTTP {response.status_code}: {said[:200]}"
        if response.status_code in _REFUSED or response.is_redirect:
            raise InputError(f"{problem} Check the url, the model and ${self.key_variable}.")
        try:
            return str(response.json()["choices"][0]["message"]["content"] or "")
        except (ValueError, LookupError, TypeError):
            raise EndpointError(problem) from None
