"""Converts errors of the Hugging Face hub's client into refusals and failures that name the cause and the fix."""

import contextlib
import errno
from collections.abc import Iterator

import huggingface_hub as hub
from huggingface_hub import errors

from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason


@contextlib.contextmanager
def translated(name: str, revision: str, field: str = "spec.model.name") -> Iterator[None]:
    """Converts the errors that are raised within the context. `field` is the one in which the user wrote `name`."""
    try:
        yield
    except Failure:
        raise
    except errors.HFValidationError as error:
        raise Refusal(Reason.MODEL_NOT_FOUND, f"{field} is neither a folder nor a hub id: {error}") from None
    except errors.HfHubHTTPError as error:
        raise _http_refusal(error, name, revision, field) from error
    except errors.CachedRepoTreeNotFoundError as error:
        raise _unreachable(field, name, "it did not list the model's files") from error
    except errors.LocalEntryNotFoundError as error:
        raise _unreachable(field, name, error.__cause__ or error) from error
    except Exception as error:  # The hub's client raises its HTTP library's errors, and the library differs by version.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"The cache at {hub.constants.HF_HUB_CACHE} has no room for {name}. Free some, or set HF_HOME."
            raise Failure(Reason.STORAGE_FULL, message, final=False) from error
        raise _unreachable(field, name, error) from error


def _http_refusal(error: errors.HfHubHTTPError, name: str, revision: str, field: str) -> Exception:
    token_fix = "set HF_TOKEN to a token that may read it (in a cluster, through spec.pod.env or envFrom)"
    if isinstance(error, errors.GatedRepoError):
        return Refusal(
            Reason.MODEL_FORBIDDEN, f"{field}: {name} is gated. Accept its terms on the hub, and {token_fix}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return Refusal(Reason.MODEL_NOT_FOUND, f"spec.model.revision: {name} has no revision {revision}.")
    if isinstance(error, errors.EntryNotFoundError):
        return Refusal(Reason.MODEL_NOT_FOUND, f"{field}: {name} lacks its config or safetensors weights.")
    if error.response.status_code in (401, 403, 404):
        return Refusal(
            Reason.MODEL_NOT_FOUND,
            f"{field}: {name} is not a folder, and the hub does not serve it "
            f"(HTTP {error.response.status_code}). Check the name; if it is private, {token_fix}.",
        )
    return _unreachable(field, name, error)


def _unreachable(field: str, name: str, cause: object) -> Exception:
    return Refusal(
        Reason.HUB_UNREACHABLE,
        f"{field}: {name} is not in the cache, or not all of it, and could not be fetched from the hub "
        f"({cause}). Allow access to the hub, or name a folder that holds the model.",
        final=False,
    )
