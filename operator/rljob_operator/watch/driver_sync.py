"""The operator's side of the sync: the signed long poll by which it reads a driver's progress and asks it to stop."""

import asyncio
import ssl
import time
from collections.abc import Callable, Iterable

import httpx

from rljob_api import sync
from rljob_api.base import Json
from rljob_operator.reconcile.observed import DriverContact

# The pause between polls, and thereby the minimum time between two writes of a job's progress.
POLL_INTERVAL_SECONDS = 1.0
# The exceptions that count as the driver not answering. ValueError covers an invalid, unsigned or oversized response.
SYNC_ERRORS = (httpx.HTTPError, TimeoutError, ValueError)
# Without this context, httpx would load the system's certificates for every client, although the sync uses none.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class DriverConnection:
    """Polls one driver, with a task and a connection of its own, so that no reconcile waits for a driver."""

    def __init__(self, pod_uid: str, url: httpx.URL, key: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the report changes in a way that the status shows, or the driver is back."""
        self.pod_uid = pod_uid
        self._url = url
        self._key = key
        self._on_change = on_change
        self._report: sync.DriverReport | None = None
        self._silent_since: float | None = None
        self._request_fields: Json = {"stop": False, "evicted": False, "saves": 0}
        self._evicted_pod_uids: set[str] = set()
        self._task = asyncio.create_task(self._poll())

    @property
    def contact(self) -> DriverContact:
        """A snapshot of the sync's state, for `decide`."""
        silent_seconds = 0 if self._silent_since is None else time.monotonic() - self._silent_since
        return DriverContact(self.pod_uid, self._report, silent_seconds)

    def request(self, *, stop: bool = False, evicted: bool = False, save_for: Iterable[str] = ()) -> None:
        """Asks the driver to stop or to save. A request is never withdrawn.

        A new request restarts the poll, because the one in flight may not return for a long time.
        """
        self._evicted_pod_uids.update(save_for)
        previous = self._request_fields
        self._request_fields = {
            "stop": stop or previous["stop"],
            "evicted": evicted or previous["evicted"],
            "saves": len(self._evicted_pod_uids),
        }
        if self._request_fields != previous:
            self._task.cancel()
            self._task = asyncio.create_task(self._poll())

    def close(self) -> None:
        self._task.cancel()

    async def _poll(self) -> None:
        async with new_client() as client:
            while True:
                try:
                    report = await self._fetch_report(client)
                except SYNC_ERRORS:
                    self._silent_since = self._silent_since or time.monotonic()
                else:
                    changed = self._silent_since or _status_fields(report) != _status_fields(self._report)
                    self._report = report
                    self._silent_since = None
                    if changed:
                        self._on_change()
                await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def _fetch_report(self, client: httpx.AsyncClient) -> sync.DriverReport:
        """Long-polls for a newer report. The first poll, and the first after an error, is answered at once."""
        after = self._report.revision if self._report and not self._silent_since else -1
        request = sync.SyncRequest(after=after, **self._request_fields)
        data = await exchange(client, self._url, self._key, request, sync.MAX_BYTES)
        return sync.DriverReport.model_validate_json(data)


def new_client() -> httpx.AsyncClient:
    """Returns an HTTP client for `exchange`. It ignores proxy settings."""
    return httpx.AsyncClient(verify=_NO_CERTIFICATES, trust_env=False, timeout=None)


async def exchange(
    client: httpx.AsyncClient, url: httpx.URL, key: str, request: sync.PollRequest, max_bytes: int
) -> bytes:
    """Sends a signed request and returns the response's body.

    Raises one of SYNC_ERRORS unless the response is signed, arrives in time and has at most `max_bytes`.
    """
    body = request.model_dump_json().encode()
    data = b""
    async with (
        asyncio.timeout(sync.MAX_WAIT_SECONDS + 10),
        client.stream("POST", url, content=body, headers=sync.request_headers(key, body)) as response,
    ):
        async for chunk in response.aiter_raw():
            data += chunk
            if len(data) > max_bytes:
                raise ValueError("the answer is too large")
    return sync.verify_response(key, request, data, response.headers.get(sync.SIGNATURE_HEADER))


def _status_fields(report: sync.DriverReport | None) -> object:
    """Returns the parts of a report that affect the job's status. The activity matters only until the job runs."""
    if report is None:
        return None
    return report.progress, report.alerts, report.trouble, report.running or (report.activity, report.detail)


def sync_url(address: str, port: int) -> httpx.URL:
    return httpx.URL(scheme="http", host=address, port=port, path=sync.PATH)
