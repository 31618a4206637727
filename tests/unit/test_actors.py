"""Typed handles, the in-process runtime, and the supervisor's account of a failure."""

import asyncio
import dataclasses
import re
import subprocess
import sys
import time

import pytest

from rljob.actors import watchdog
from rljob.actors.base import Actor, Location, Placement
from rljob.actors.in_process import InProcessRuntime
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.usercode.main_thread import MainThread
from rljob_api.errors import Failure, Refusal
from tests.support import needs


class ProbeActor(Actor):
    role = "trainer"

    async def echo(self, value):
        return value

    async def fetch(self, future):
        return await future

    async def fail(self, error):
        raise error

    async def hang(self):
        await asyncio.wrap_future(self._context.executor(runs_user_code=True).submit(sleep_through_errors))


def sleep_through_errors():
    for _ in range(3):
        try:  # noqa: SIM105
            time.sleep(999)
        except BaseException:
            pass


@pytest.fixture
def supervisor():
    with MainThread() as main_thread:
        runtime = InProcessRuntime(main_thread)
        yield ActorSupervisor(runtime, lambda: None)
        runtime.close()
    assert runtime.join(30)


@pytest.fixture
def actor(supervisor):
    spawned = supervisor.spawn(ProbeActor, 0, Placement("trainer"))
    supervisor.set_location(spawned, Location("node", "pod", oom_kills_at_start=2**62))
    return spawned


def test_half_of_a_result_goes_to_another_actor_by_its_future(supervisor, actor):
    other = supervisor.spawn(ProbeActor, 1, Placement("trainer"))
    first, second = actor.call_split(ProbeActor.echo, ("for the driver", "for the other"))
    assert supervisor.wait([first, other.call(ProbeActor.fetch, second)]) == ["for the driver", "for the other"]


def test_a_killed_actor_fails_its_unfinished_calls_and_all_later_ones(supervisor, actor):
    waiting = actor.call(Actor.wait_for_failure)
    assert supervisor.ready([waiting], 0.01) == []
    supervisor.runtime.kill(actor)
    for call in (waiting, actor.call(ProbeActor.echo, 1)):
        with pytest.raises(ActorLost, match="Probe 0 on pod was killed"):
            supervisor.get(call)


@pytest.mark.parametrize(
    ("error", "reason", "message"),
    [
        (Refusal("InvalidModel", "Name another."), "InvalidModel", "Name another."),
        (KeyError("x"), "WorkerError", "Probe 0 on pod raised KeyError: 'x'"),
        (MemoryError("no room"), "OutOfMemory", "Probe 0 on pod ran out of memory. Raise spec.trainer.resources"),
    ],
)
def test_an_actors_error_becomes_a_failure_at_once_though_another_call_waits(supervisor, actor, error, reason, message):
    with pytest.raises(Failure, match=re.escape(message)) as caught:
        supervisor.wait([actor.call(Actor.wait_for_failure), actor.call(ProbeActor.fail, error)])
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("error", "quoted"),
    [
        (RuntimeError("NCCL error: unhandled system error\nmore"), True),
        (Failure("WorkerError", "vLLM could not start: NCCL error."), True),
        (None, True),
        (KeyError("x"), False),
    ],
)
def test_nccls_warnings_are_quoted_when_it_fails_or_its_process_dies(supervisor, actor, tmp_path, error, quoted):
    (tmp_path / "7.log").write_text("pod:7:9 [0] ibvwrap.cc:1 NCCL WARN Call to ibv_create_cq failed\n")
    location = Location("node", "pod", oom_kills_at_start=2**62)
    supervisor.set_location(actor, dataclasses.replace(location, nccl_logs=str(tmp_path)))
    if error is None:
        supervisor.runtime.kill(actor)
    with pytest.raises(Failure) as caught:
        supervisor.get(actor.call(ProbeActor.fail, error))
    assert caught.value.message.endswith(" NCCL warned: Call to ibv_create_cq failed") == quoted


def test_a_stalled_actor_is_interrupted_and_its_line_named_though_it_catches_everything(supervisor, actor, monkeypatch):
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0)

    def watch():
        guard, call = watchdog.ProgressWatchdog(actor, supervisor), actor.call(ProbeActor.hang)
        while not supervisor.ready([call], 0.05):
            guard.kill_if_stalled("500ms")

    with pytest.raises(Failure, match=r"no progress for 500ms, and was stuck at .*test_actors.py:\d+ in sleep_through"):
        MainThread.current.serve_during(watch)


def test_mypy_checks_a_call_to_an_actor(tmp_path):
    (tmp_path / "calls.py").write_text(
        "from rljob.actors.base import Actor, Handle\n"
        "class Rank(Actor):\n"
        "    async def learn(self, step: int) -> float: return 0\n"
        "class Engine(Actor):\n"
        "    async def sleep(self) -> None: ...\n"
        "def drive(rank: Handle[Rank]) -> None:\n"
        "    loss: float = rank.call(Rank.learn, 1).result()\n"
        "    rank.call(Actor.health_check)\n"
        "    rank.call(Rank.learn, 'one')\n"
        "    rank.call(Engine.sleep)\n"
        "    name: str = rank.call(Rank.learn, 1).result()\n"
    )
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--config-file=",
        "--follow-imports=silent",
        "--cache-dir=cache",
        "calls.py",
    ]
    for module in ("__init__.py", "actors/__init__.py", "actors/base.py"):
        (copy := tmp_path / "rljob" / module).parent.mkdir(exist_ok=True)
        copy.write_text("" if "__init__" in module else (needs.ROOT / "workload/rljob" / module).read_text())
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert set(re.findall(r"calls.py:(\d+): error", output)) == {"9", "10", "11"}, output
