"""The preflight's checks of a text environment."""

import asyncio
from collections.abc import Sequence

from rljob.envs.base import CheckContext, EnvironmentCheck
from rljob.envs.errors import UNAVOIDABLE_ERRORS
from rljob.envs.tasks import Task
from rljob.envs.text.client import ProcessTextEnv
from rljob.envs.text.sandboxed import SandboxedTextEnv
from rljob.images import Content
from rljob.sandboxes.errors import Died, Fault
from rljob.usercode.base import UserCodeError
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# The number of tasks to try. An intermittent error is no reason to refuse a job, so all of them must fail for that.
CHECKED_TASKS = 4
ARBITRARY_ACTION = "look"


async def reset_and_step(instances: ProcessTextEnv | SandboxedTextEnv, context: CheckContext) -> Content:
    """Calls `reset` and `step` on several tasks until one works. Returns an observation from `reset`.

    The job is refused if every `reset` fails, or if every task fails with one of `UNAVOIDABLE_ERRORS`. Other errors
    of the user's code give a notice.
    """
    observations: list[Content] = []

    async def check_task(task: Task) -> None:
        async with instances.instance() as instance:
            observations.append(await instance.reset(**task.row))
            step = await instance.step(ARBITRARY_ACTION)
            if not isinstance(step.observation, str):  # This finds out whether the model can be shown pictures.
                context.chat.render([{"role": "user", "content": step.observation}])

    errors: list[UserCodeError] = []
    running = [asyncio.create_task(check_task(context.splits.all_tasks[index])) for index in range(CHECKED_TASKS)]
    try:
        for finished in asyncio.as_completed(running):
            try:
                await finished
                break
            except UserCodeError as error:
                errors.append(error)
            except Died as error:
                errors.append(UserCodeError(str(error), "Crash"))
            except Fault as fault:
                raise context.location.sandbox_failure(fault) from None
    finally:
        for check in running:
            check.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    if errors:
        refusal = context.location.refusal(Reason.INVALID_ENVIRONMENT, "", errors[0])
        is_unavoidable = not observations or all(error.kind in UNAVOIDABLE_ERRORS for error in errors)
        if len(errors) == CHECKED_TASKS and is_unavoidable:
            raise refusal
        context.notice(f"{refusal.message} An episode in which this happens is a fault.")
    return observations[0]


def first_prompt(messages: Sequence[Json], context: CheckContext, tools: Sequence[Json] = ()) -> EnvironmentCheck:
    """Returns the result of a check whose episode starts with `messages`. Refuses the job if they do not fit."""
    rendered = context.chat.render(messages, tools)
    length = len(context.chat.encode(rendered))
    if length >= context.max_length:
        raise Refusal(
            Reason.PROMPTS_TOO_LONG,
            f"The first prompt of environment {context.location.name} has {length} tokens, "
            f"and spec.model.maxLength is {context.max_length}.",
        )
    return EnvironmentCheck(messages, rendered)
