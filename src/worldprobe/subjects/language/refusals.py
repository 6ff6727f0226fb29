"""Why a model could not be loaded, and what to do about it."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    StrictDataclassError,
)
from safetensors import SafetensorError

from worldprobe.errors import InputError

NOT_CAUSAL = "{} is not a causal language model. Choose one that predicts the next token, such as GPT-2 or Llama."
_REFUSALS = (401, 403, 404)


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ImportError as error:  # Of a quantiser, or of what the model's own code uses. It says what to install.
        raise InputError(f"{name} needs a package that is missing. {' '.join(str(error).split())}") from error
    except (OSError, ValueError, SafetensorError, StrictDataclassError) as error:
        raise InputError(_explain(name, error)) from error


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(name: str, error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        if isinstance(cause, RepositoryNotFoundError):
            return (
                f"There is no model or folder named {name}. Check the spelling; if it is private, run `hf auth login`."
            )
        if (status := _status(cause)) in _REFUSALS:
            return (
                f"The hub did not give out {name} (HTTP {status}). Check the name and revision; "
                "if the model is gated or private, get access and run `hf auth login`."
            )
        if isinstance(cause, LocalEntryNotFoundError) and _status(cause.__cause__) not in _REFUSALS:
            return (
                f"Could not reach the Hugging Face hub, and {name} is not in the local cache. "
                "Check the network and HF_HUB_OFFLINE, or give a folder that holds the model."
            )
        cause = cause.__cause__ or cause.__context__
    if "trust_remote_code" in str(error):
        return f"{name} needs its own code to run. Read that code and, if you trust it, pass --trust-remote-code."
    reason = str(error).strip().partition("\n")[0].rstrip(".: ")
    return f"Could not load {name}: {reason}. Give a hub id, or a folder written by save_pretrained."
