"""Tries users' code before the run, in processes that can be killed."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from rljob.envs.dataset.scoring import LEAST_IMPORT_SECONDS
from rljob.envs.registry import DatasetEnvironment, TextEnvironment
from rljob.envs.tasks import Task, TaskList
from rljob.sandboxes.errors import Died, Fault
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.pool import UserCodePool
from rljob_api.base import Json, seconds
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec

# Code that fails now and then is no reason to refuse a job, so only failing on all of these counts.
TRIES = 4
# Errors that no reply of the model's could have caused, or could avoid.
HOPELESS = ("MissingColumn", "Misuse", "NameError", "ModuleNotFoundError", "ImportError", "Timeout", "Crash")
ANY_ACTION = "look"


@dataclass(frozen=True)
class EnvironmentLocation:
    """How messages name an environment."""

    name: str
    field: str
    searched: str
    """Where modules were looked for."""

    def refusal(self, reason: Reason, what: str, error: UserCodeError | None = None) -> Refusal:
        where = f" {self.searched}" if error and error.kind == "NoSuchModule" else ""
        return Refusal(reason, f"In environment {self.name}, {what}{error or ''}{where}. ({self.field})")

    def sandbox_failure(self, fault: Fault, task: str = "") -> Failure:
        message = f"In environment {self.name}, {task and f'task {task}, '}{str(fault).rstrip('. ')}. ({self.field})"
        return (
            Failure(Reason.SANDBOX_LOST, message, False)
            if fault.reason == Reason.SANDBOX_LOST
            else Refusal(fault.reason, message)
        )


async def import_code(player: DatasetEnvironment, place: EnvironmentLocation) -> None:
    for function in player.scorer.functions:
        try:
            await function.check()
        except UserCodeError as error:
            raise place.refusal(Reason.INVALID_REWARD, f"reward {function.label} ", error) from None
    try:
        await player.tools.open()
    except UserCodeError as error:
        raise place.refusal(Reason.INVALID_TOOL, "", error) from None


async def try_environment(
    player: TextEnvironment, tasks: TaskList, place: EnvironmentLocation, notice: Callable[[str], None]
) -> list[Json]:
    """Resets it and takes a step. Returns the messages that an episode starts with."""
    observations: list[str] = []

    async def attempt(task: Task) -> None:
        async with player.environment.instance() as instance:
            observations.append(await instance.reset(**task.row))
            await instance.step(ANY_ACTION)

    errors: list[UserCodeError] = []
    attempts = [asyncio.create_task(attempt(tasks[index])) for index in range(TRIES)]
    try:
        for finished in asyncio.as_completed(attempts):
            try:
                await finished
                break
            except UserCodeError as error:
                errors.append(error)
            except Died as error:
                errors.append(UserCodeError(str(error), "Crash"))
            except Fault as fault:
                raise place.sandbox_failure(fault) from None
    finally:
        for each in attempts:
            each.cancel()
        await asyncio.gather(*attempts, return_exceptions=True)
    if errors:
        refusal = place.refusal(Reason.INVALID_ENVIRONMENT, "", errors[0])
        if len(errors) == TRIES and (not observations or all(error.kind in HOPELESS for error in errors)):
            raise refusal
        notice(f"{refusal.message} An episode in which this happens is a fault.")
    return [*player.system, {"role": "user", "content": observations[0]}]


async def try_algorithm(spec: LanguageSpec, home: CodeLocation, searched: str) -> None:
    """Calls the user's advantage and loss functions on made-up episodes."""
    timeout = max(seconds(spec.timeouts.call), LEAST_IMPORT_SECONDS)
    for name, given in (("advantage", spec.algorithm.advantage), ("loss", spec.algorithm.loss)):
        if given.function:
            adapter = f"rljob.training.plugins:Users{name.title()}"
            pool = UserCodePool(given.function, adapter, {"config": given.config}, home, 1, timeout)
            try:
                await pool.call("trial", timeout)
            except UserCodeError as error:
                where = f" {searched}" if error.kind == "NoSuchModule" else ""
                message = f"spec.algorithm.{name}.function {given.function} {error}{where}."
                raise Refusal(Reason.INVALID_FUNCTION, message) from None
            finally:
                pool.close()
