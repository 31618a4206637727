"""The operator's side of the sync: one task and one connection for each driver, outside of reconcile."""

import asyncio
import ssl
import time
from collections.abc import Callable, Iterable

import httpx

from rljob_api import sync
from rljob_api.base import Json
from rljob_operator.reconcile.observed import DriverContact

# Also the shortest time between two writes of a job's progress.
PAUSE_SECONDS = 1.0
SILENCE = (httpx.HTTPError, TimeoutError, ValueError)
# httpx would load the system's certificates for every client, though the sync uses none.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Link:
    def __init__(self, pod_uid: str, url: httpx.URL, key: str, on_news: Callable[[], None]) -> None:
        self.pod_uid = pod_uid
        self._url, self._key, self._on_news = url, key, on_news
        self._report: sync.DriverReport | None = None
        self._silent_since: float | None = None
        self._wishes: Json = {"stop": False, "evicted": False, "saves": 0}
        self._saved_for: set[str] = set()
        self._task = asyncio.create_task(self._poll())

    @property
    def contact(self) -> DriverContact:
        return DriverContact(
            self.pod_uid, self._report, 0 if self._silent_since is None else time.monotonic() - self._silent_since
        )

    def ask(self, stop: bool = False, evicted: bool = False, save_for: Iterable[str] = ()) -> None:
        """Nothing that was asked is taken back. The poll starts anew, since the one under way may wait for long yet."""
        self._saved_for.update(save_for)
        before = self._wishes
        self._wishes = {
            "stop": stop or before["stop"],
            "evicted": evicted or before["evicted"],
            "saves": len(self._saved_for),
        }
        if self._wishes != before:
            self._task.cancel()
            self._task = asyncio.create_task(self._poll())

    def close(self) -> None:
        self._task.cancel()

    async def _poll(self) -> None:
        async with client() as own:
            while True:
                try:
                    report = await self._ask(own)
                except SILENCE:
                    self._silent_since = self._silent_since or time.monotonic()
                else:
                    news = self._silent_since or _gist(report) != _gist(self._report)
                    self._report, self._silent_since = report, None
                    if news:
                        self._on_news()
                await asyncio.sleep(PAUSE_SECONDS)

    async def _ask(self, own: httpx.AsyncClient) -> sync.DriverReport:
        after = self._report.revision if self._report and not self._silent_since else -1
        request = sync.SyncRequest(after=after, **self._wishes)
        return sync.DriverReport.model_validate_json(await exchange(own, self._url, self._key, request, sync.MAX_BYTES))


def client() -> httpx.AsyncClient:
    return httpx.AsyncClient(verify=_NO_CERTIFICATES, trust_env=False, timeout=None)


async def exchange(own: httpx.AsyncClient, url: httpx.URL, key: str, request: sync.Poll, limit: int) -> bytes:
    """Raises one of SILENCE unless the answer is signed, in time and within the limit."""
    body, data = request.model_dump_json().encode(), b""
    async with (
        asyncio.timeout(sync.MAX_WAIT_SECONDS + 10),
        own.stream("POST", url, content=body, headers=sync.request_headers(key, body)) as answer,
    ):
        async for piece in answer.aiter_raw():
            if len(data := data + piece) > limit:
                raise ValueError("the answer is too large")
    return sync.signed(key, request, data, answer.headers.get(sync.SIGNATURE_HEADER))


def _gist(report: sync.DriverReport | None) -> object:
    return report and (report.progress, report.alerts, report.trouble, report.running or report.activity)


def url_of(address: str, port: int) -> httpx.URL:
    return httpx.URL(scheme="http", host=address, port=port, path=sync.PATH)
