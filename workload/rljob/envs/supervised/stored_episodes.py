"""The environment whose tasks are another run's successful episodes, for rejection sampling."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from rljob.envs import splitting
from rljob.envs.base import CheckContext, Environment, EnvironmentCheck
from rljob.envs.conversation import Sampler
from rljob.envs.dataset.loading import prompt_hash
from rljob.envs.dataset.row_values import BadRow
from rljob.envs.splitting import LoadContext
from rljob.envs.supervised import preview, selection
from rljob.envs.supervised.demonstrations import Demonstration
from rljob.envs.supervised.table import DemonstrationTable
from rljob.envs.tasks import Task, TaskSplits
from rljob.envs.tool_parsing import load_reader
from rljob.episodes import Rollout
from rljob.images import BadImage
from rljob.models.template_markup import assistant_message
from rljob.models.tool_calls.reader import ToolCallReader
from rljob.storage import episode_images, imitated
from rljob.storage.folder import RunFolder
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import StoredEpisodesSpec


class StoredEpisodesEnvironment(Environment):
    """An environment with `episodes` in its spec. It has no rewards, so nothing is ever sampled in it.

    A *conversation* here is the record of one selected episode: its `id`, the fields of its `Demonstration`, and
    `promptHash`, which is the same as that of its task in a dataset.
    """

    spec_field = "episodes"

    @property
    def source(self) -> StoredEpisodesSpec:
        assert self.settings.episodes
        return self.settings.episodes

    def tasks(self, context: LoadContext, field: str) -> TaskSplits:
        field = f"{field}.episodes"
        copy = next((folder for folder in context.run_folders if imitated.exists(folder, self.source)), None)
        conversations = imitated.read(copy, self.source) if copy else self._select(context, field)
        table = DemonstrationTable(self.settings.name, context)
        try:
            for conversation in conversations:
                self._add(conversation, table)
        except BadImage as error:
            raise Refusal(Reason.INVALID_DATA, f"{field}: an episode has an image that {error}.") from None
        return splitting.split(self.settings, table.finish(f"The episodes of {self.settings.name}"), None, context)

    def copy_inputs(self, splits: TaskSplits, folder: RunFolder) -> None:
        def conversations() -> Iterator[Json]:
            for index in range(len(splits.all_tasks)):
                task = splits.all_tasks[index]
                yield {"id": task.id, **vars(Demonstration.of(task)), **task.row}

        if not imitated.exists(folder, self.source):
            imitated.write(folder, self.source, conversations)

    async def run_group(self, task: Task, samplers: Sequence[Sampler], trainer_state: Json) -> list[Rollout]:
        raise AssertionError("Stored episodes have no rewards to evaluate with.")

    async def check(self, context: CheckContext) -> EnvironmentCheck:
        task = context.splits.all_tasks[0]
        rows = preview.describe_first_task(context.splits, context.chat, context.max_length)
        rendered = context.chat.render(task.messages, Demonstration.of(task).tools)
        return EnvironmentCheck(task.messages, rendered, trained_rows=rows)

    def why_no_success(self) -> str:
        return "it has no rewards."

    def _add(self, conversation: Json, table: DemonstrationTable) -> None:
        task_id = conversation["id"]
        demonstration = Demonstration(conversation["messages"], conversation["trained"], conversation["tools"])
        if not demonstration.trained:
            table.skip(task_id)
            return
        row = {"promptHash": conversation["promptHash"]}
        task = demonstration.to_task(self.settings.name, task_id, demonstration.trained[0], row, conversational=True)
        try:
            table.add(task, row["promptHash"], json.dumps(vars(demonstration), default=repr))
        except BadRow as error:
            raise Refusal(Reason.INVALID_DATA, f"{task_id} {error}.") from None

    def _select(self, context: LoadContext, field: str) -> Iterator[Json]:
        """Yields the conversations of the other run."""
        assert context.locate_episodes
        folder = context.locate_episodes(self.settings, field)
        record = selection.open_run(folder, self.source, field)
        examples = {
            environment["name"]: len(environment.get("dataset", {}).get("examples", ()))
            for environment in record.spec["environments"]
        }
        get_reader = cache(partial(load_reader, context.chat, self.spec.model, self.code))
        for name, episode in selection.select(folder, self.source, field, context.notice):
            messages = episode_images.load_messages(folder.content, episode["messages"])
            try:
                demonstration = _to_demonstration(messages, episode["turns"], episode.get("tools", []), get_reader)
            except BadRow as error:
                raise Refusal(Reason.INVALID_DATA, f"{field}: in {folder.uri}, {name} {error}.") from None
            prompt = demonstration.messages[: min(demonstration.trained, default=0)]
            hashed = prompt_hash(prompt, examples.get(episode["environment"], 0))
            yield {"id": name, **vars(demonstration), "promptHash": hashed}


def _to_demonstration(
    messages: Sequence[Json], turns: int, tools: Sequence[Json], get_reader: Callable[[], ToolCallReader]
) -> Demonstration:
    """Converts an episode, whose last `turns` assistant messages were sampled. Any before those were in its prompt."""
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    sampled = replies[max(len(replies) - turns, 0) :]
    converted = []
    for index, message in enumerate(messages[: max(sampled, default=0) + 1]):
        if message["role"] == "history":  # An agent has written this reply, and not the model.
            message = message | {"role": "assistant"}
        elif message["role"] == "tool":
            message = {key: value for key, value in message.items() if key != "tool_call_id"}
        elif index in sampled and tools:
            has_results = index + 1 < len(messages) and messages[index + 1]["role"] == "tool"
            message = _with_parsed_calls(message, tools, get_reader(), has_results)
        converted.append(message)
    return Demonstration(converted, sampled, tools)


def _with_parsed_calls(reply: Json, tools: Sequence[Json], reader: ToolCallReader, has_results: bool) -> Json:
    parsed = reader.read(reply["content"], tools)
    if parsed.calls:
        return assistant_message(parsed.preamble.rstrip(), calls=[(call.name, call.arguments) for call in parsed.calls])
    if has_results:
        raise BadRow(
            f"has a tool call that this model's parser, {reader.parser_name}, cannot read. "
            "If another model wrote it, name that model's parser in spec.model.toolParser"
        )
    return reply
