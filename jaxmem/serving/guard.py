"""Who may use the endpoint. Any web page can send requests to a port on its visitor's machine."""

import hmac
import ipaddress
import re
from collections.abc import Mapping

from jaxmem.errors import require
from jaxmem.serving.protocol import ApiError

KEY_VARIABLE = "JAXMEM_API_KEY"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_key(key: str | None, host: str) -> None:
    require(
        bool(key) or is_loopback(host),
        f"Any address but loopback needs a key: set ${KEY_VARIABLE}.",
    )


def check_access(headers: Mapping[str, str], key: str | None, *, any_host: bool) -> None:
    """A foreign Host means that a page's own name was pointed at this machine.

    A server for other machines goes by any name, and relies on its key.
    """
    host = headers.get("host", "").lower()
    name = _HOST.fullmatch(host)
    if not (any_host or (name and is_loopback(name[1] or name[2]))):
        raise ApiError(403, "This server answers only to localhost.", "foreign_host")
    if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
        raise ApiError(403, "This server does not answer other sites' pages.", "foreign_origin")
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if key and not (
        scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key.encode())
    ):
        raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
