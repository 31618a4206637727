"""Starts a language-model job's actors, and keeps the engines supplied with the trainer's weights."""

import contextlib
import logging
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from rljob import machine
from rljob.algorithms.distribution import Distribution
from rljob.driver import fit, placement
from rljob.driver.calls import Calls, Lost
from rljob.driver.phases import Phases
from rljob.driver.plan import Plan
from rljob.driver.team import Team
from rljob.driver.troubles import Troubles
from rljob.inference.engine import EngineConfig
from rljob.rollout.worker import RolloutConfig
from rljob.sandboxes.broker import Contact
from rljob.training.messages import TrainerConfig
from rljob.training.transfer import Broken, Seat
from rljob_api.errors import Failure

log = logging.getLogger(__name__)
Turn = Literal["trainer", "transfer", "engines"]


class Crew:
    def __init__(
        self,
        plan: Plan,
        phases: Phases,
        calls: Calls,
        troubles: Troubles,
        distribution: Distribution,
        broker: Contact | None,
    ) -> None:
        self._plan, self._spec, self._calls, self._wait = plan, plan.spec, calls, calls.wait
        phases.start("WaitingForWorkers")
        actors = placement.place(plan.spec, calls)
        self.ranks, self._serving = ([each.actor for each in role] for role in (actors.ranks, actors.engines))
        machines = self._wait([actor.describe.remote() for actor in (*self.ranks, *self._serving)])
        of_ranks, of_engines = machines[: len(self.ranks)], machines[len(self.ranks) :]
        for role, own in (("trainer", of_ranks), ("inference", of_engines)):
            if size := min((each.gpu_bytes for each in own), default=0):
                fit.require_on_gpu(plan.job, role, size, bf16=all(each.quick_bf16 for each in own))
        self.bf16 = all(each.quick_bf16 for each in of_ranks)
        self.ranks_on_a_node = max(Counter(each.boot_id for each in of_ranks).values(), default=0)

        phases.start("LoadingModel")
        self._of_worker = RolloutConfig(plan.spec, plan.model, plan.resolved.max_length, plan.bundle, broker)
        self._of_engines = list(self._engine_configs(of_engines))
        starting = [worker.start.remote(self._of_worker, self._serving) for worker in actors.workers]
        starting += [
            engine.start.remote(plan.resolved.engine, config)
            for engine, config in zip(self._serving, self._of_engines, strict=True)
        ]
        if plan.spec.colocated:
            self._wait(starting)  # vLLM counts all memory that a GPU loses while it starts as its own.
            self._wait(self.tell_engines("sleep"))
        self._turn: Turn = "trainer"
        if self.ranks:
            self._start_trainer(of_ranks, distribution, phases)

        phases.start("ConnectingEngines")
        self._wait(starting)
        self.engines = Team("engine", self._serving, calls, phases, troubles, plan.spec.timeouts.startup)
        self.workers = Team("rollout worker", actors.workers, calls, phases, troubles, plan.spec.timeouts.startup)
        self._generation, self._version, self._told = 0, 0, (self._serving, actors.workers)
        if self.ranks:
            self._connect()

    def start_healing(self) -> None:
        """What fails during the start would fail again. A colocated engine could not start beside the trainer."""
        spec, calls = self._spec, self._calls

        def engine(seat: int) -> tuple[Any, Any]:
            actor = placement.spawn_engine(spec, calls, seat)
            return actor, actor.step_in.remote(self._plan.resolved.engine, self._of_engines[seat])

        def worker(seat: int) -> tuple[Any, Any]:
            return (actor := placement.spawn_worker(calls, seat)), actor.step_in.remote(self._of_worker)

        self.engines.recruit, self.workers.recruit = None if spec.colocated else engine, worker

    def tend(self) -> None:
        """The ranks must be idle. A new engine gets requests only once it has the current weights."""
        self.engines.tend()
        if not self.ranks:
            self._serving = self.engines.members
        elif any(engine not in self._serving for engine in self.engines.members):
            self.send_weights(self._version)
        self.workers.tend()
        if (now := (self._serving, self.workers.members)) != self._told:
            self._told = now
            for worker in self.workers.members:
                worker.use.remote(self._serving)

    def send_weights(self, version: int) -> None:
        """To the engines that there are. Any other gets them as it arrives."""
        self._version = version
        self.give_turn("transfer")
        self.engines.call_roll()
        if not (engines := self.engines.members):
            return
        # Should one be lost while the group is made, or under NCCL, a rank may wait for ever. That ends the attempt.
        if engines != self._serving:
            self._serving, self._generation = engines, self._generation + 1
            self._connect()
        sending = self.tell_ranks("send_weights", self._plan.resolved.engine == "vllm")
        try:
            self._wait([*sending, *self.tell_engines("receive_weights", version)])
        except Failure as failure:
            if self._nccl:
                raise
            self._give_up_transfer(sending, failure)

    def _give_up_transfer(self, sending: list[Any], cause: Failure) -> None:
        """Each engine may have only some of the weights, or wait for the one that is gone. So none goes on serving."""
        self._await_senders(self._calls.ready(sending, patience=0))
        receiving, self._serving = self._serving, []
        for engine in receiving:
            self.engines.lose(engine, cause)
        self._await_senders(sending)

    def _await_senders(self, calls: list[Any]) -> None:
        """Raises if a rank has failed of itself."""
        while calls:
            for call in self._calls.ready(calls):
                calls = [each for each in calls if each != call]
                with contextlib.suppress(Broken):
                    self._calls.result(call)

    def engines_idle_share(self) -> float | None:
        """Since it was last asked. An engine that is slow to answer, or lost, is left out."""
        shares, deadline = list[float](), time.monotonic() + 1
        for call in [engine.idle_share.remote() for engine in self.engines.members]:
            with contextlib.suppress(Lost):
                shares += map(self._calls.result, self._calls.ready([call], max(deadline - time.monotonic(), 0)))
        return round(statistics.fmean(shares), 3) if shares else None

    def tell_ranks(self, method: str, *arguments: Any) -> list[Any]:
        return [rank.call.remote(method, *arguments) for rank in self.ranks]

    def tell_engines(self, method: str, *arguments: Any) -> list[Any]:
        return [engine.call.remote(method, *arguments) for engine in self._serving]

    def give_turn(self, turn: Turn) -> None:
        """One side always leaves before the other comes. For a transfer, the trainer leaves only what it sends."""
        if not self._spec.colocated or turn == self._turn:
            return
        if turn == "trainer":
            self._wait(self.tell_engines("sleep"))
            self._wait(self.tell_ranks("fetch"))
        else:
            assert self._turn != "engines"
            self._wait(self.tell_ranks("park", turn == "transfer"))
            self._wait(self.tell_engines("wake", turn == "transfer"))
        self._turn = turn

    def _start_trainer(self, machines: list[machine.Machine], distribution: Distribution, phases: Phases) -> None:
        self._place = self._wait([self.ranks[0].open_meeting_point.remote()])[0]
        self._wait(list(self._start_ranks(machines, distribution)))
        phases.start("Rehearsing")
        for notice in self._wait(self.tell_ranks("rehearse"))[0]:
            log.warning("%s", notice)
        self._report_transport(len({each.boot_id for each in machines}))

    def _start_ranks(self, machines: list[machine.Machine], distribution: Distribution) -> Iterator[Any]:
        spec, plan = self._spec, self._plan
        log.info("Trainer: %d ranks, ZeRO-%d, %s", len(machines), plan.resolved.zero, "bf16" if self.bf16 else "fp32")
        runs_code = spec.algorithm.advantage.function or spec.algorithm.loss.function
        for number, (rank, threads) in enumerate(zip(self.ranks, machine.share_cores(machines), strict=True)):
            config = TrainerConfig(
                model=plan.model,
                algorithm=spec.recipe,
                distribution=distribution,
                sharding=replace(plan.job.sharding, bf16=self.bf16),
                lora=plan.job.shape.lora,
                max_length=plan.resolved.max_length,
                steps=spec.steps,
                seed=spec.seed,
                gpu=spec.trainer.gpus > 0,
                threads=threads,
                code=plan.bundle if runs_code else None,
            )
            yield rank.start.remote(config, Seat(self._place, number, len(machines)))

    def _engine_configs(self, machines: list[machine.Machine]) -> Iterator[EngineConfig]:
        spec, plan = self._spec, self._plan
        log.info("Engines: %d (%s)", len(machines), plan.resolved.engine)
        for each, threads in zip(machines, machine.share_cores(machines), strict=True):
            yield EngineConfig(
                model=plan.model,
                max_length=plan.resolved.max_length,
                bf16=each.quick_bf16,
                threads=threads,
                gpus=spec.inference.tensor_parallel if spec.engines_have_gpus else 0,
                gpu_memory_utilization=plan.job.gpu_share,
                lora=plan.job.shape.lora,
                sleeps=spec.colocated,
                arguments=spec.inference.engine_args,
            )

    @property
    def _nccl(self) -> bool:
        """NCCL refuses two members on one GPU. An adapter goes to the engine's disk, so not to each of its GPUs."""
        spec = self._spec
        apart = spec.trainer.gpus > 0 and spec.inference.gpus > 0
        return apart and self._plan.resolved.engine == "vllm" and not spec.model.lora

    def _connect(self) -> None:
        width, engines = 1 if self._spec.model.lora else self._spec.inference.tensor_parallel, self._serving
        first = Seat(self._place, 0, 1 + len(engines) * width, self._nccl, self._generation)
        log.info("Weights go to the engines over %s", "NCCL" if self._nccl else "gloo")
        joining = [each.call.remote("join", replace(first, rank=1 + n * width)) for n, each in enumerate(engines)]
        self._wait([*joining, *self.tell_ranks("open_channel", first)])

    def _report_transport(self, nodes: int) -> None:
        found = set(self._wait(self.tell_ranks("transport"))) - {None} if self._spec.trainer.gpus else set()
        if "Socket" in found and nodes > 1:
            log.warning(
                "NCCL joins the trainer's %d nodes over TCP. For InfiniBand, the pods need its devices: "
                "see docs/gpus.md.",
                nodes,
            )
        elif found:
            log.info("NCCL's network: %s", ", ".join(sorted(found)))
