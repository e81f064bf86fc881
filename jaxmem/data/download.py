"""Fetching a data set's file into the cache, once."""

from pathlib import Path
from typing import NamedTuple

from jaxmem.data.cache import cache_folder
from jaxmem.data.files import digest, exclusively
from jaxmem.data.progress import Report, silent
from jaxmem.errors import InputError

_TIMEOUT = 30  # seconds of silence
_BLOCK = 1 << 20


class RemoteFile(NamedTuple):
    """The URL and checksum of a data set's file."""

    url: str
    sha256: str = ""
    """Checked, if it is known."""

    @classmethod
    def on_hub(cls, data_set: str, name: str) -> "RemoteFile":
        from huggingface_hub import hf_hub_url

        return cls(hf_hub_url(data_set, name, repo_type="dataset"))

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def fetch(source: RemoteFile, report: Report = silent) -> Path:
    """The file in the cache. An interrupted download goes on from where it stopped."""
    import pooch

    folder = cache_folder() / "data" / digest(*source)
    if (folder / source.name).exists():
        return folder / source.name

    def resuming(url: str, target: str, _: object) -> None:
        """Pooch's own downloader would start again after an interruption."""
        _download(source, partial := folder / ".partial", report)
        partial.replace(target)

    remedy = f"Get {source.name} from {source.url}, and pass its path as --data."
    pooch.get_logger().setLevel("WARNING")
    with exclusively(folder, wait=3600):
        try:
            known = source.sha256 or None
            return Path(pooch.retrieve(source.url, known, source.name, folder, downloader=resuming))
        except OSError as error:  # which the errors of `requests` are too
            raise InputError(f"The download failed ({_reason(error)}). {remedy}") from error
        except ValueError as error:
            raise InputError(
                f"The download does not have the expected SHA-256. {remedy}"
            ) from error


def _reason(error: OSError) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"HTTP {status}" if status else error.strerror or type(error).__name__


def _download(source: RemoteFile, partial: Path, report: Report) -> None:
    import requests

    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(source.url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
        if have and response.status_code == requests.codes.range_not_satisfiable:
            partial.unlink()
            return _download(source, partial, report)
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise OSError(None, "the reply is a web page")
        have *= response.status_code == requests.codes.partial_content
        total = have + int(response.headers.get("Content-Length", 0))
        with partial.open("ab" if have else "wb") as file:
            for block in response.iter_content(_BLOCK):
                report(f"downloading {source.name}, MB", file.tell() // _BLOCK, total // _BLOCK)
                file.write(block)
