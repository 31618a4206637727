"""The actor that hosts one trainer rank.

It imports torch only after it has claimed its GPU, so that it never sees another actor's.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rljob import machine, nccl
from rljob.actors.base import ActorContext, ActorDied, Future, Location, P, R
from rljob.actors.device_actor import DeviceActor
from rljob.jobs.language import gpu_sharing
from rljob.storage.backend import CHUNK_BYTES

if TYPE_CHECKING:
    from rljob.episodes import LossSum, Row, Trajectory
    from rljob.models.files import Shapes
    from rljob.storage.export import ExportContents
    from rljob.training.messages import ExportPart, NetworkRole, StepStats, TrainerConfig, TrialMeasurement
    from rljob.training.rank import TrainerRank
    from rljob.weights.rendezvous import GroupRank


class TrainerActor(DeviceActor):
    """Exposes a `TrainerRank` to the driver. Methods without a docstring forward to the rank's method of that name.

    All collective operations run on one thread, in order. The event loop stays free, so a checkpoint's files
    can go to storage while the rank trains.
    """

    role = "trainer"
    _rank: TrainerRank

    def __init__(self, context: ActorContext) -> None:
        super().__init__(context)
        self._thread = context.executor()
        self._gathered_files: dict[str, bytes] = {}
        """The export's files that are waiting to be written, by name."""
        self._forward_passes = 0
        self._shutting_down = False

    async def claim_devices(self) -> Location:
        """Restricts the process to its GPU, and returns where it runs. This must be the first call."""
        self._location = self._context.claim_devices()
        return self._location

    async def describe_machine(self) -> machine.Machine:
        """Returns the hardware that is available to this rank."""
        has_gpu = bool(self._location.devices)
        return await self._run(machine.describe, has_gpu)

    async def open_rendezvous(self) -> str:
        """Starts the rendezvous through which process groups form, and returns its address. Only rank 0 hosts one."""
        from rljob.weights.rendezvous import Rendezvous

        self._rendezvous = Rendezvous(self._context.address)
        return self._rendezvous.address

    async def import_backend(self) -> None:
        """Imports the training backend, which may take longer than `test_collectives` is allowed to."""
        from rljob.training.backends.choice import load_backend

        await self._run(load_backend)

    async def test_collectives(self, member: GroupRank, gpu: bool) -> bool:
        """Joins the other ranks in the process group that they will train in, and returns whether it works."""
        from rljob.hardware import collective_probe
        from rljob.training.backends.choice import load_backend

        backend = load_backend()
        await self._run(backend.start_process_group, member, gpu)
        return await self._run(collective_probe.gives_right_results, backend.device())

    async def start(self, config: TrainerConfig, member: GroupRank) -> None:
        """Joins the other ranks, unless `test_collectives` has, and loads the model."""

        def create_rank() -> None:
            from rljob.training.rank import TrainerRank

            self._rank = TrainerRank(config, member, self._count_pass)

        await self._run(create_rank)

    async def rehearse(self) -> list[str]:
        return await self._run(self._rank.rehearse)

    async def start_trial_update(self) -> None:
        await self._run(self._rank.start_trial_update)

    async def start_routing_replay(self, rows: Sequence[Row]) -> str | None:
        return await self._run(self._rank.start_routing_replay, rows)

    async def finish_trial_update(self, rows: Sequence[Row]) -> TrialMeasurement:
        return await self._run(self._rank.finish_trial_update, rows)

    async def nccl_transport(self) -> str | None:
        """Returns the network that NCCL chose, such as IB or Socket, or None if it has not logged one."""
        return nccl.transport(self._location.nccl_logs) if self._location.nccl_logs else None

    async def progress(self) -> int:
        """Returns the number of forward passes so far."""
        return self._forward_passes

    async def fetch_groups(self, groups: Sequence[Future[list[Trajectory]]]) -> None:
        """Fetches a step's trajectories directly from the rollout workers, and keeps them for `learn`."""
        self._groups = await asyncio.gather(*groups)

    async def learn(self, step: int) -> StepStats:
        """Trains on the groups from the last `fetch_groups`."""
        return await self._run(self._rank.learn, self._groups, step)

    async def measure_loss(self) -> LossSum:
        """Returns the loss on the rows from the last `fetch_groups`, without training on them."""
        return await self._run(self._rank.measure_loss, self._groups)

    async def copy_policy_to_reference(self) -> None:
        await self._run(self._rank.copy_policy_to_reference)

    async def gpu_memory(self) -> gpu_sharing.GpuMemory:
        """Measures the memory of this rank's GPU. It may be called before `start`."""
        return await self._run(gpu_sharing.measure)

    async def release_cached_memory(self) -> None:
        """Frees the GPU memory that torch has cached, for the engine to use."""
        from rljob import gpu

        await self._run(gpu.release_cached_memory)

    async def offload(self, keep_weights: bool) -> None:
        await self._run(self._rank.offload, keep_weights)

    async def onload(self) -> None:
        await self._run(self._rank.onload)

    async def connect_engines(self, member: GroupRank) -> str:
        return await self._run(self._rank.connect_engines, member)

    async def send_weights(self, file_layout: bool) -> None:
        await self._run(self._rank.send_weights, file_layout)

    async def export_parts(self) -> list[ExportPart]:
        return await self._run(self._rank.export_parts)

    async def export_contents(self) -> ExportContents:
        return await self._run(self._rank.export_contents)

    async def gather_file(self, part: ExportPart, holder: int) -> tuple[int, Shapes]:
        """Gathers a part from all ranks into a file, which rank `holder` keeps in memory until `release_file`.

        Returns the file's size and the shapes of its tensors on that rank, and `(0, {})` on the others.
        """
        content = await self._run(self._rank.dump, part, holder)
        if not content:
            return 0, {}
        from rljob.training.parameters import tensor_shapes

        self._gathered_files[part.file] = content
        return len(content), tensor_shapes(content)

    async def read_chunk(self, name: str, offset: int) -> bytes:
        """Returns one chunk of a gathered file, for the driver to write."""
        return self._gathered_files[name][offset : offset + CHUNK_BYTES]

    async def release_file(self, name: str) -> None:
        """Frees a gathered file that has been written."""
        del self._gathered_files[name]

    async def call_state(self, method: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a method of the rank's `RankState`, beside any training. See `RankCaller`."""
        return await asyncio.to_thread(method, self._rank.state, *args, **kwargs)

    async def start_restore(self, optimizer_steps: dict[NetworkRole, int], learning_rate_scale: float) -> None:
        await self._run(self._rank.start_restore, optimizer_steps, learning_rate_scale)

    async def finish_restore(self) -> None:
        await self._run(self._rank.finish_restore)

    async def shut_down(self) -> None:
        """Interrupts any training after its current forward pass, and frees the networks and the process group."""
        self._shutting_down = True
        await self._run(self._close)

    def _close(self) -> None:
        if hasattr(self, "_rank"):
            self._rank.close()
            del self._rank
        if hasattr(self, "_rendezvous"):
            from rljob.training.backends.choice import load_backend

            load_backend().end_process_group()
            self._rendezvous.close()

    def _count_pass(self) -> None:
        """Runs on the rank's thread after each forward pass, which is also where a shutdown can interrupt it."""
        if self._shutting_down:
            raise ActorDied
        self._forward_passes += 1

    async def _run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs a blocking function on the rank's thread."""
        return await asyncio.wrap_future(self._thread.submit(function, *args, **kwargs))
