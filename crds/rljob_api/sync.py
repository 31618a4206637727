"""The one exchange between a driver and whoever runs it: long-polled, and signed in both directions.

It carries state, not events, so either side may restart at any time.
"""

import hashlib
import hmac
import secrets

from pydantic import Field

from rljob_api.base import Record
from rljob_api.status import Alert, Progress

PORT = 8700
PATH = "/v1/sync"
SIGNATURE_HEADER = "X-RLJob-Signature"
MAX_BYTES = 64 * 1024
MAX_WAIT_SECONDS = 20.0


class Poll(Record):
    nonce: str = Field(default_factory=lambda: secrets.token_hex(16))
    after: int = -1
    """The revision that the caller has. The answer waits for another."""
    wait_seconds: float = Field(MAX_WAIT_SECONDS, ge=0, le=MAX_WAIT_SECONDS)


class SyncRequest(Poll):
    stop: bool = False
    """Asks the driver to save after this step, and end."""
    evicted: bool = False
    """Asks it to save the last finished step at once, and end: a pod that it cannot do without is being evicted."""
    saves: int = 0
    """Rises with each eviction of a pod that it can replace. It then saves, and goes on."""


class DriverReport(Record):
    revision: int = 0
    activity: str = "Starting"
    """The phase that the driver is in, such as LoadingModel."""
    running: bool = False
    """Whether this attempt has finished a step."""
    progress: Progress | None = None
    alerts: list[Alert] = Field(default_factory=list)
    trouble: Alert | None = None
    """What the driver is waiting out or mending."""


def sign_request(key: str, body: bytes) -> str:
    return _sign(key, b"request\n" + body)


def request_headers(key: str, body: bytes) -> dict[str, str]:
    return {
        SIGNATURE_HEADER: sign_request(key, body),
        "Content-Type": "application/json",
        "Accept-Encoding": "identity",
    }


def sign_report(key: str, request: Poll, body: bytes) -> str:
    """Covers the request's nonce, so that an old answer cannot be played again."""
    return _sign(key, b"report\n" + request.nonce.encode() + b"\n" + body)


def same_signature(given: str | None, expected: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), expected.encode())


def signed(key: str, request: Poll, body: bytes, signature: str | None) -> bytes:
    if not same_signature(signature, sign_report(key, request, body)):
        raise ValueError("the answer is not signed by this job's driver")
    return body


def read_report(key: str, request: SyncRequest, body: bytes, signature: str | None) -> DriverReport:
    return DriverReport.model_validate_json(signed(key, request, body, signature))


def derive_key(operator_key: str, purpose: str, job_uid: str, attempt: int) -> str:
    return _sign(operator_key, f"{purpose}/{job_uid}/{attempt}".encode())


def _sign(key: str, message: bytes) -> str:
    return hmac.new(key.encode(), message, hashlib.sha256).hexdigest()
