"""Tries an environment's rewards before the run."""

from collections.abc import Callable

from rljob.envs.answers import as_text
from rljob.envs.scoring import Scorer
from rljob.envs.tasks import Task, Tasks
from rljob.usercode.pool import UserCodeError
from rljob_api.base import Json
from rljob_api.errors import Refusal

TASKS_TO_TRY = 3


async def check_imports(scorer: Scorer, field: str, searched: str) -> None:
    for index, function in enumerate(scorer.functions):
        try:
            await function.check()
        except UserCodeError as error:
            where = f" {searched}" if error.kind == "NoSuchModule" else ""
            message = f"Reward {function.settings.label} {error}{where}. ({field}.rewards[{index}])"
            raise Refusal("InvalidReward", message) from None


async def try_rewards(scorer: Scorer, tasks: Tasks, field: str, notice: Callable[[str], None]) -> None:
    """Scores the first tasks' reference answers. A reward may fairly fail on those, as it expects a model's reply."""
    tried = [tasks[index] for index in range(min(len(tasks), TASKS_TO_TRY))]
    for index, function in enumerate(scorer.functions):
        errors = []
        for task in tried:
            try:
                await function.score(**reference_reply(task))
                break
            except UserCodeError as error:
                errors.append(error)
                if error.kind == "Timeout":
                    break
        if not errors:
            continue
        message = f"Reward {function.settings.label}, tried on {tried[0].id}, {errors[0]}. ({field}.rewards[{index}])"
        hopeless = function.settings.name or all(error.kind in ("MissingColumn", "NameError") for error in errors)
        if len(errors) == len(tried) and hopeless:
            raise Refusal("InvalidReward", message)
        notice(message)


def reference_reply(task: Task) -> Json:
    completion = as_text(task.row.get("answer", ""))
    messages = [*task.messages, {"role": "assistant", "content": completion}]
    return {"completion": completion, "row": task.row, "messages": messages, "stop_reason": "stop"}
