"""The actor that hosts one copy of a sequence classifier. It imports torch only after it has claimed its GPU."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rljob import machine
from rljob.actors.base import ActorContext, Location
from rljob.actors.device_actor import DeviceActor
from rljob_api.reasons import Reason

if TYPE_CHECKING:
    from rljob.inference.classifier_engine import ClassifierConfig, ClassifierEngine, ClassifierInput, Logits


class ClassifierActor(DeviceActor):
    """Exposes a `ClassifierEngine`: rollout workers call `classify`, and the driver everything else."""

    role = "reward"

    def __init__(self, context: ActorContext) -> None:
        super().__init__(context)
        self._engine: ClassifierEngine | None = None
        self._failure_cause: str | None = None

    async def claim_devices(self) -> Location:
        """Restricts the process to its own GPU. Call it first."""
        self._location = self._context.claim_devices()
        return self._location

    async def describe_machine(self) -> machine.Machine:
        return machine.describe(has_gpu=bool(self._location.devices))

    async def start(self, config: ClassifierConfig, field: str) -> Location:
        """Loads the model. `field` is where the manifest names it."""
        location = await self.claim_devices()
        from rljob.inference.classifier_engine import ClassifierEngine
        from rljob.models.frozen import blaming

        with blaming(field):
            self._engine = ClassifierEngine(config)
        return location

    async def classify(self, inputs: Sequence[ClassifierInput]) -> list[Logits]:
        """Returns the logits of each input. After any error the actor counts as lost, so no error becomes a score."""
        assert self._engine
        try:
            return await self._engine.classify(inputs)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            self._failure_cause = f"{type(error).__name__}: {first_line}"
            raise
        finally:
            await self.health_check()

    async def health_check(self) -> None:
        if self._failure_cause:
            from rljob.inference.engine import EngineLost

            pod = machine.name()
            message = f"The reward model on {pod} has failed with {self._failure_cause}."
            raise EngineLost(Reason.WORKER_LOST, message, final=False, pod=pod)

    async def wait_for_failure(self) -> None:
        while True:
            await self.health_check()
            await asyncio.sleep(1)

    async def shut_down(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None
