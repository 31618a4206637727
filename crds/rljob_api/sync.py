"""The protocol by which the operator, or the CLI in a local run, polls a driver for its progress.

Requests are long polls, and messages are signed in both directions. They carry state rather than events, so either side
can restart at any time.
"""

import hashlib
import hmac
import secrets

from pydantic import Field

from rljob_api.base import ApiModel
from rljob_api.status import Alert, Progress

PORT = 8700
PATH = "/v1/sync"
SIGNATURE_HEADER = "X-RLJob-Signature"
MAX_BYTES = 64 * 1024
MAX_WAIT_SECONDS = 20.0


class PollRequest(ApiModel):
    """The fields that every long-poll request to a driver has."""

    nonce: str = Field(default_factory=lambda: secrets.token_hex(16))
    after: int = -1
    """The revision that the caller already has. The driver waits for a different one before it responds."""
    wait_seconds: float = Field(MAX_WAIT_SECONDS, ge=0, le=MAX_WAIT_SECONDS)


class SyncRequest(PollRequest):
    """A request for the driver's report, which can also ask the driver to save or stop."""

    stop: bool = False
    """Asks the driver to save a checkpoint after the current step, and exit."""
    evicted: bool = False
    """Asks the driver to save the last finished step immediately and exit, as an essential pod is being evicted."""
    saves: int = 0
    """A counter of evictions of replaceable pods. Whenever it rises, the driver saves a checkpoint and continues."""


class DriverReport(ApiModel):
    """The driver's response to a `SyncRequest`."""

    revision: int = 0
    activity: str = "Starting"
    """What the driver is doing, as a reason such as LoadingModel."""
    detail: str | None = None
    """A sentence on how far the activity has come."""
    running: bool = False
    """Whether this attempt has finished a step."""
    progress: Progress | None = None
    alerts: list[Alert] = Field(default_factory=list)
    trouble: Alert | None = None
    """The problem that the driver is currently waiting out or recovering from."""


def sign_request(key: str, body: bytes) -> str:
    return _sign(key, b"request\n" + body)


def request_headers(key: str, body: bytes) -> dict[str, str]:
    return {
        SIGNATURE_HEADER: sign_request(key, body),
        "Content-Type": "application/json",
        "Accept-Encoding": "identity",
    }


def sign_report(key: str, request: PollRequest, body: bytes) -> str:
    """Signs a response. The signature covers the request's nonce, so that an old response cannot be replayed."""
    return _sign(key, b"report\n" + request.nonce.encode() + b"\n" + body)


def signatures_match(received: str | None, expected: str) -> bool:
    """Compares two signatures in constant time."""
    return hmac.compare_digest((received or "").encode(errors="replace"), expected.encode())


def verify_response(key: str, request: PollRequest, body: bytes, signature: str | None) -> bytes:
    """Returns the body of a response if its signature is valid, and otherwise raises a ValueError."""
    if not signatures_match(signature, sign_report(key, request, body)):
        raise ValueError("the answer is not signed by this job's driver")
    return body


def read_report(key: str, request: SyncRequest, body: bytes, signature: str | None) -> DriverReport:
    """Verifies and parses the driver's response to `request`."""
    return DriverReport.model_validate_json(verify_response(key, request, body, signature))


def derive_key(operator_key: str, purpose: str, job_uid: str, attempt: int) -> str:
    """Derives the signing key for one purpose in one attempt of a job from the operator's key."""
    return _sign(operator_key, f"{purpose}/{job_uid}/{attempt}".encode())


def _sign(key: str, message: bytes) -> str:
    return hmac.new(key.encode(), message, hashlib.sha256).hexdigest()
