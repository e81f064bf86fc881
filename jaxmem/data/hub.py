"""Finding a checkpoint: a local folder, or a Hugging Face id to download."""

import hashlib
import logging
from contextlib import suppress
from functools import cache, partial, partialmethod
from pathlib import Path

from jaxmem.data.files import sha256
from jaxmem.errors import InputError, require

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

TEXT_FILES = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja"]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def checkpoint_folder(model: str | Path, *, weights: bool, revision: str | None = None) -> Path:
    """The folder with the model's configuration and tokenizer and, if asked for, its weights."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    require(not path.exists(), f"{path} is a file. Name the folder that holds config.json.")

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class Late(tqdm):
        """No bar for files that are already in the cache."""

        __init__ = partialmethod(tqdm.__init__, delay=2)

    patterns = TEXT_FILES + (_WEIGHT_FILES if weights else [])
    find = partial(
        snapshot_download, str(model), revision=revision, allow_patterns=patterns, tqdm_class=Late
    )
    try:
        return Path(find())
    except Exception as error:  # the hub's client and its HTTP library share no base class
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        with suppress(Exception):
            folder = Path(find(local_files_only=True))
            if any(folder.glob(_WEIGHT_FILES[0] if weights else "config.json")):
                _warn_once(f"{model} could not be updated, so {folder.name[:8]} is used: {reason}")
                return folder
        if isinstance(error, GatedRepoError):
            raise InputError(
                f"{model} is gated. Accept its terms on its Hugging Face page, and then log in "
                "with `hf auth login`, or set HF_TOKEN."
            ) from error
        private = isinstance(error, RepositoryNotFoundError)
        raise InputError(
            f"{str(model)!r} is neither a folder nor a Hugging Face model that could be "
            f"downloaded: {reason}" + " If it is private, log in with `hf auth login`." * private
        ) from error


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def local_fingerprint(model: str | Path) -> str | None:
    """A hash of a folder's checkpoint, which training may replace. None for a Hugging Face id."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return None
    paths = sorted({path for name in TEXT_FILES + _WEIGHT_FILES for path in folder.glob(name)})
    hashes = (_file_hash(path.absolute(), path.stat().st_ctime_ns) for path in paths)
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def model_fingerprint(model: str | Path) -> str:
    """The hash of a local checkpoint, or the revision of a Hugging Face model."""
    return local_fingerprint(model) or checkpoint_folder(model, weights=False).name


@cache
def _file_hash(path: Path, changed: int) -> str:
    return sha256(path)
