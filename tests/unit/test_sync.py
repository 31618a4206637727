"""The operator's and the driver's ends of the sync, over loopback."""

import asyncio
import socket

import httpx
import pytest

from rljob.driver.sync import SyncServer
from rljob_api import sync
from rljob_api.status import Progress
from rljob_operator.watch.driver_sync import DriverConnection
from rljob_operator.watch.queue import WorkQueue


@pytest.fixture
def driver():
    listener = socket.create_server(("127.0.0.1", 0))
    return SyncServer(listener, "key"), httpx.URL(f"http://127.0.0.1:{listener.getsockname()[1]}{sync.PATH}")


def test_progress_reaches_the_operator(driver):
    server, url = driver

    async def follow():
        news = asyncio.Queue()
        link = DriverConnection("pod", url, "key", lambda: news.put_nowait(link.contact.report))
        assert not (await news.get()).running
        server.publish(running=True, progress=Progress(step=5))
        return await asyncio.wait_for(news.get(), sync.MAX_WAIT_SECONDS / 2)

    assert asyncio.run(follow()).progress.step == 5


def test_hundreds_of_drivers_that_never_answer_hold_up_no_other(driver):
    _, url = driver

    async def follow(silent):
        slow = [
            DriverConnection("slow", url.copy_with(port=silent.getsockname()[1]), "key", pytest.fail)
            for _ in range(200)
        ]
        link = DriverConnection("pod", url, "key", (news := asyncio.Event()).set)
        await asyncio.wait_for(news.wait(), sync.MAX_WAIT_SECONDS)
        return link.contact.report, {connection.contact.silent_seconds for connection in slow}

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as silent:
        assert asyncio.run(follow(silent)) == (sync.DriverReport(), {0})


@pytest.mark.parametrize(
    ("key", "activity"), [("another job's key", "Starting"), ("key", "x" * sync.MAX_BYTES)], ids=["key", "size"]
)
def test_a_false_or_huge_answer_counts_as_silence(driver, key, activity):
    server, url = driver
    server.publish(activity=activity)

    async def follow():
        link = DriverConnection("pod", url, key, lambda: None)
        for _ in range(200):
            await asyncio.sleep(0.02)
            if link.contact.silent_seconds:
                break
        return link.contact

    contact = asyncio.run(follow())
    assert (contact.report, contact.silent_seconds > 0) == (None, True)


def test_only_a_signed_request_stops_the_driver_and_an_answer_cannot_be_replayed(driver):
    server, url = driver
    request = sync.SyncRequest(stop=True)
    body = request.model_dump_json().encode()
    assert httpx.post(url, content=body, trust_env=False).status_code == 401
    assert not server.requests.stop
    answer = httpx.post(url, content=body, headers=sync.request_headers("key", body), trust_env=False)
    assert server.requests.stop
    with pytest.raises(ValueError, match="not signed"):
        sync.read_report("key", sync.SyncRequest(), answer.content, answer.headers[sync.SIGNATURE_HEADER])


def test_the_queue_joins_news_never_overlaps_a_job_and_retries_an_error():
    async def scenario():
        queue, events, finished = WorkQueue(), [], asyncio.Event()

        async def reconcile(key):
            events.append("in")
            if len(events) == 1:
                queue.add(key)
                queue.add(key)
            await asyncio.sleep(0.01)
            events.append("out")
            if len(events) == 4:
                raise OSError("the API server is away")
            if len(events) == 6:
                finished.set()

        workers = [asyncio.create_task(queue.work(reconcile)) for _ in range(3)]
        queue.add(("ns", "uid"))
        queue.add(("ns", "uid"))
        await finished.wait()
        await asyncio.sleep(0.1)
        assert not any(worker.done() for worker in workers)
        return events

    assert asyncio.run(scenario()) == ["in", "out"] * 3


def test_urgent_news_goes_first_and_takes_the_place_of_a_jobs_other_news():
    async def scenario():
        queue, order = WorkQueue(), []

        async def reconcile(key):
            order.append(key)

        for key, urgent in (("a", False), ("b", False), ("c", True), ("b", True), ("c", False)):
            queue.add(key, urgent)
        worker = asyncio.create_task(queue.work(reconcile))
        await asyncio.sleep(0.05)
        worker.cancel()
        return order

    assert asyncio.run(scenario()) == ["c", "b", "a"]
