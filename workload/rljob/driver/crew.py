"""Starts a language-model job's actors, and lets trainer and engines take turns where they share a GPU."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from rljob import machine
from rljob.algorithms.distribution import Distribution
from rljob.driver import fit, placement
from rljob.driver.calls import Calls
from rljob.driver.phases import Phases
from rljob.driver.plan import Plan
from rljob.inference.engine import EngineConfig
from rljob.rollout.worker import RolloutConfig
from rljob.training.messages import TrainerConfig
from rljob.training.transfer import Seat

log = logging.getLogger(__name__)
Turn = Literal["trainer", "transfer", "engines"]


class Crew:
    def __init__(self, plan: Plan, phases: Phases, calls: Calls, distribution: Distribution) -> None:
        self._plan, self._spec, self._wait = plan, plan.spec, calls.wait
        phases.start("WaitingForWorkers")
        actors = placement.place(plan.spec, calls)
        self.ranks, self.engines = ([each.actor for each in role] for role in (actors.ranks, actors.engines))
        self.workers = actors.workers
        machines = self._wait([actor.describe.remote() for actor in (*self.ranks, *self.engines)])
        of_ranks, of_engines = machines[: len(self.ranks)], machines[len(self.ranks) :]
        for role, own in (("trainer", of_ranks), ("inference", of_engines)):
            if size := min(each.gpu_bytes for each in own):
                fit.require_on_gpu(plan.job, role, size, bf16=all(each.quick_bf16 for each in own))
        self.bf16 = all(each.quick_bf16 for each in of_ranks)

        phases.start("LoadingModel")
        self._place = self._wait([self.ranks[0].open_meeting_point.remote()])[0]
        config = RolloutConfig(plan.spec, plan.model, plan.resolved.max_length, plan.bundle)
        starting = [worker.start.remote(config, self.engines) for worker in self.workers]
        starting += self._start_engines(of_engines)
        if plan.spec.colocated:
            self._wait(starting)  # vLLM counts all memory that a GPU loses while it starts as its own.
            self._wait(self.tell_engines("sleep"))
        self._turn: Turn = "trainer"
        self._wait(list(self._start_ranks(of_ranks, distribution)))

        phases.start("Rehearsing")
        for notice in self._wait(self.tell_ranks("rehearse"))[0]:
            log.warning("%s", notice)
        self._report_transport(len({each.boot_id for each in of_ranks}))

        phases.start("ConnectingEngines")
        self._wait(starting)
        self._connect()

    def tell_ranks(self, method: str, *arguments: Any) -> list[Any]:
        return [rank.call.remote(method, *arguments) for rank in self.ranks]

    def tell_engines(self, method: str, *arguments: Any) -> list[Any]:
        return [engine.call.remote(method, *arguments) for engine in self.engines]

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

    def _start_engines(self, machines: list[machine.Machine]) -> Iterator[Any]:
        spec, plan = self._spec, self._plan
        log.info("Inference: %d %s engines", len(machines), plan.resolved.engine)
        for engine, each, threads in zip(self.engines, machines, machine.share_cores(machines), strict=True):
            config = EngineConfig(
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
            yield engine.start.remote(plan.resolved.engine, config)

    def _connect(self) -> None:
        spec = self._spec
        # NCCL refuses two members on one GPU. An adapter goes to the engine's disk, so not to each of its GPUs.
        apart = spec.trainer.gpus > 0 and spec.inference.gpus > 0
        nccl = apart and self._plan.resolved.engine == "vllm" and not spec.model.lora
        width = 1 if spec.model.lora else spec.inference.tensor_parallel
        first = Seat(self._place, 0, 1 + len(self.engines) * width, nccl)
        log.info("Weights reach the engines over %s", "NCCL" if nccl else "gloo")
        joining = [each.call.remote("join", replace(first, rank=1 + n * width)) for n, each in enumerate(self.engines)]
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
