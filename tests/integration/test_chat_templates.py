"""Tool calls, thinking and the ends of turns, with the chat templates of published models."""

import asyncio
import json

import pytest

from rljob.algorithms.distribution import Distribution
from rljob.envs.agent.gateway.gateway import Gateway
from rljob.envs.conversation import Conversation, Sampler
from rljob.envs.dataset.environment import DatasetEnvironment
from rljob.envs.tool_parsing import load_reader
from rljob.episodes import Reply, to_rows
from rljob.inference.engine import Decoding
from rljob.models import template_markup
from rljob.models.tool_calls import parsers
from rljob.models.tool_calls.reader import ToolCall
from rljob.models.tool_calls.selection import choose_reader
from rljob.usercode.base import CodeLocation
from rljob_api.errors import Refusal
from rljob_api.spec import ModelSpec
from tests.support import jobs, templates

PARAMETERS = {"path": {"type": "string", "description": "Where."}, "lines": {"type": "integer", "description": "Many."}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read",
            "description": "Reads.",
            "parameters": {"type": "object", "properties": PARAMETERS},
        },
    }
]
MARKUP = '<a href="x">\n  <think>no</think> & {"k": [1]}</a>'
ASK = {"role": "user", "content": "What is in it?"}
NEVER_WRITE_CALLS = {"lfm2", "lfm2_training", "lfm2_v3", "lfm2_v3_training"}
ONE_OF_EACH_FORMAT = [
    *("qwen3", "qwen3_5_think", "llama3_2", "gemma4_v7", "glm4moe", "gptoss", "mistral_large_4", "deepseekv4_1_flash"),
    *("olmo3_instruct", "lfm2_2_5", "muse_spark", "inkling", "lfm2", "phi3"),
]
HERMES_CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'


class ScriptedModel:
    """Writes assistant messages as the chat template does, and stops at an end token as an engine would."""

    def __init__(self, chat, *messages):
        self.chat = chat
        self.texts = [message if isinstance(message, str) else self.write(message) for message in messages]
        self.prompts = []
        self.sampler = Sampler(chat, self.generate, Decoding(Distribution(), 2000, chat.end_tokens), 50_000, 0)

    def write(self, message):
        """Returns the text of the template's conversation after the assistant's header, or raises a `Refusal`."""
        results = [
            {"role": "tool", "name": "read", "tool_call_id": call["id"], "content": "-"}
            for call in message.get("tool_calls", ())
        ]
        whole = self.chat.apply_template([ASK, message, *results], TOOLS, False).partition(ASK["content"])[2]
        header = self.chat.render([ASK], TOOLS).partition(ASK["content"])[2]
        while not whole.startswith(header):  # The prompt ends with thinking marks that this message does not.
            header = header[: header.rindex("<")]
        return self.chat.prefilled_text(header) + whole.removeprefix(header) + self.chat.end_texts[-1]

    async def generate(self, request):
        prompt = self.chat.tokenizer.decode(list(request.prompt.tokens))
        self.prompts.append(prompt)
        text = self.texts[len(self.prompts) - 1].removeprefix(self.chat.prefilled_text(prompt))
        tokens = self.chat.encode(text)
        end = next(index for index, token in enumerate(tokens) if token in request.decoding.end_tokens)
        return Reply(tuple(tokens[: end + 1]), (-1.0,) * (end + 1), "stop", 0)


def message(*arguments, content="", thinking="Perhaps 3."):
    return template_markup.assistant_message(content, thinking, [("read", call) for call in arguments])


def three_turns(chat, markup=MARKUP):
    """Returns a model that calls the tool in two turns and then answers, and the arguments of all its calls."""
    parallel = [{"path": "b"}, {"path": "second"}]
    model = ScriptedModel(chat)
    try:
        has_parallel_calls = "second" in model.write(message(*parallel))
    except Refusal:
        has_parallel_calls = False
    first, second = [{"path": markup, "lines": 12}], parallel if has_parallel_calls else parallel[:1]
    return ScriptedModel(chat, message(*first), message(*second), message(content="7")), first + second


def play_dataset(chat, model, settings=None, code=None):
    """Plays one episode as a dataset does, with a tool that only records its calls."""
    spec = jobs.spec(environments=[jobs.environment(tools=["a:b"])], model={"name": "m", **(settings or {})})
    environment, received = DatasetEnvironment(spec.environments[0], spec, code), []

    async def run_call(call):
        received.append(call.arguments)
        return f"result {len(received)}."

    async def play():
        environment.tools.open = lambda: asyncio.sleep(0)
        environment.tools.schemas = TOOLS
        environment.tools._run_call = run_call
        await environment.open(chat)
        conversation = Conversation(model.sampler, [ASK], TOOLS)
        return conversation, await environment._complete(conversation, model.sampler)

    return *asyncio.run(play()), received


def play_agent(chat, model):
    """Plays one episode as an agent does over OpenAI's API. Returns the conversation, the last message and the calls."""
    conversation, reader = Conversation(model.sampler), choose_reader(chat, None)
    gateway, messages, received = Gateway(conversation, model.sampler, 9, lambda: reader), [ASK], []
    while True:
        request = json.dumps({"messages": messages, "tools": TOOLS}).encode()
        status, _, body = asyncio.run(gateway.answer("/v1/chat/completions", request))
        assert status == 200, body
        reply = json.loads(body)["choices"][0]["message"]
        if "tool_calls" not in reply:
            return conversation, reply, received
        messages.append({key: value for key, value in reply.items() if key != "reasoning_content"})
        for call in reply["tool_calls"]:
            received.append(json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"result {len(received)}."})


def assert_one_exact_row(chat, model, conversation, calls):
    [row] = to_rows(conversation.turns)
    assert row.tokens_T[row.sampled_T].tolist() == [token for turn in conversation.turns for token in turn.reply.tokens]
    assert len(conversation.turns) == 3
    # What follows the last call is what the template writes there.
    history = [ASK, message({"path": "LAST"}), {"role": "tool", "name": "read", "tool_call_id": "call00000"}]
    history[-1]["content"] = "result 1."
    after_call = chat.render(history, TOOLS).partition("LAST")[2]
    assert model.prompts[1].endswith(after_call[after_call.index(chat.markup.call_end) :])
    assert all(model.prompts[2].count(f"result {number}.") == 1 for number in range(1, len(calls) + 1))


@pytest.mark.parametrize(
    "names", [ONE_OF_EACH_FORMAT, pytest.param(templates.names(), marks=pytest.mark.long)], ids=["some", "all"]
)
def test_the_templates_that_show_tools_play_three_turns_or_are_refused_with_the_cause(tmp_path, names):
    played, refused = [], {}
    for name in names:
        chat = templates.chat_for(tmp_path, templates.read(name))
        if "Reads." not in template_markup.try_render(chat.apply_template, [ASK], TOOLS):
            with pytest.raises(Refusal, match=r"does not show tools|fails on these messages"):
                choose_reader(chat, None)
            continue
        try:
            choose_reader(chat, None)
        except Refusal as refusal:
            refused[name] = refusal.message
            continue
        model, calls = three_turns(chat)
        conversation, completion, received = play_dataset(chat, model)
        assert (received, completion.answer.strip()) == (calls, "7"), name
        assert completion.thinking.strip() == ("Perhaps 3." if "Perhaps" in model.texts[2] else ""), name
        assert_one_exact_row(chat, model, conversation, calls)

        model, calls = three_turns(chat)
        conversation, reply, received = play_agent(chat, model)
        assert (received, reply["content"].strip()) == (calls, "7"), name
        assert_one_exact_row(chat, model, conversation, calls)
        played.append(name)

    print(f"{len(played)} of {len(played) + len(refused)} templates played")
    assert refused.keys() == NEVER_WRITE_CALLS & set(names)
    assert all("never writes a call" in cause for cause in refused.values())
    assert len(played) >= 0.9 * (len(played) + len(refused))


@pytest.mark.parametrize(
    ("name", "tool_parser", "reasoning_parser"),
    [
        ("qwen3", "hermes", "qwen3"),
        ("qwen3_5_think", "qwen3_coder", "qwen3"),
        ("glm4_7", "glm47", "glm47"),
        ("gemma4", "gemma4", "gemma4"),
        ("nemotron_3_nano", "qwen3_coder", "nemotron_v3"),
    ],
)
def test_vllms_server_reads_the_same_calls_and_answer(tmp_path, name, tool_parser, reasoning_parser):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser.parser_manager import ParserManager

    chat = templates.chat_for(tmp_path, templates.read(name), chatTemplateArgs={"enable_thinking": True})
    # vLLM's reasoning parsers remove thinking tags even from an argument.
    model, calls = three_turns(chat, MARKUP.replace("think", "b"))
    conversation, completion, _ = play_dataset(chat, model)
    assert choose_reader(chat, None).parser_name == tool_parser

    served, request = [], ChatCompletionRequest(messages=[], tools=TOOLS)
    for turn in conversation.turns:
        parser_class = ParserManager.get_parser(tool_parser, reasoning_parser, enable_auto_tools=True)
        parser = parser_class(chat.tokenizer, request.tools, chat_template_kwargs=chat.template_args)
        _, content, found = parser.parse(chat.decode(turn.reply.tokens), request, True, turn.reply.tokens)
        served += [json.loads(call.arguments) for call in found or ()]
    assert (served, content.strip()) == (calls, completion.answer.strip())


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_hermes_and_llama_work_without_vllm(tmp_path, monkeypatch, name):
    monkeypatch.setattr(parsers, "find_spec", lambda _: None)
    monkeypatch.setattr(parsers, "_import_vllm", None)
    chat = templates.chat_for(tmp_path, templates.read(name))
    model, calls = three_turns(chat)
    conversation, _, received = play_dataset(chat, model)
    assert received == calls
    assert_one_exact_row(chat, model, conversation, calls)
    with pytest.raises(Refusal, match=r"No parser can read .*<function=.*Install vLLM"):
        choose_reader(templates.chat_for(tmp_path, templates.read("qwen3_coder")), None)


def test_a_named_parser_must_exist_and_read_the_templates_calls(tmp_path):
    chat = templates.chat_for(tmp_path, templates.read("qwen3_coder"))
    assert choose_reader(chat, "qwen3_xml").parser_name == "qwen3_xml"
    with pytest.raises(Refusal, match=r"hermes cannot read .*<function=.*qwen3_coder will be used"):
        choose_reader(chat, "hermes")
    with pytest.raises(Refusal, match="Did you mean qwen3_coder"):
        choose_reader(chat, "qwen_coder")
    chat = templates.chat_for(tmp_path, templates.read("lfm2"), special=["<|tool_call_start|>", "<|tool_call_end|>"])
    reply = '<|tool_call_start|>[read(path="a")]<|tool_call_end|>'
    assert choose_reader(chat, "lfm2").read(reply, TOOLS).calls == [ToolCall("read", {"path": "a"})]


OWN_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls %}"
    "<do>{{ c.function.name }} {{ c.function.arguments | tojson }}</do>{% endfor %}<|end|>{% endfor %}<|assistant|>"
)
OWN_PARSERS = """
import json, re
from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser

def parse(text, tools):
    return [{"name": name, "arguments": json.loads(rest)} for name, rest in re.findall(r"<do>(\\w+) (.*?)</do>", text)]

def broken(text, tools):
    return text.nope

class Plugin(Hermes2ProToolParser):
    def extract_tool_calls(self, model_output, request):
        calls = parse(model_output, ())
        return super().extract_tool_calls("".join(f"<tool_call>{json.dumps(c)}</tool_call>" for c in calls), request)
"""


def test_users_bring_a_function_or_a_vllm_plugin(tmp_path):
    (tmp_path / "own_parsers.py").write_text(OWN_PARSERS)
    chat, code = templates.chat_for(tmp_path, OWN_TEMPLATE), CodeLocation(tmp_path)
    with pytest.raises(Refusal, match="parser of your own"):
        choose_reader(chat, None)
    for name in ("own_parsers:parse", "own_parsers:Plugin"):
        model, calls = three_turns(chat)
        assert play_dataset(chat, model, {"toolParser": name}, code)[2] == calls
    for name, cause in (("own_parsers:broken", "has no attribute 'nope'"), ("absent:parse", "no module absent")):
        with pytest.raises(Refusal, match=cause):
            load_reader(chat, ModelSpec(name="m", toolParser=name), code)


def test_a_tokenizers_response_template_is_used_first(tmp_path):
    chat = templates.chat_for(tmp_path, OWN_TEMPLATE)
    call = {"function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"<do>(?P<name>\w+) ", "close": "</do>", "repeats": True, "content": "json"}
    chat.tokenizer.response_template = {
        "start_anchor": "<|assistant|>",
        "fields": {"tool_calls": field | {"transform": call}},
    }
    model, calls = three_turns(chat)
    assert (choose_reader(chat, None).parser_name, play_dataset(chat, model)[2]) == ("hf", calls)


@pytest.mark.parametrize(
    ("name", "reply", "calls", "unparsed"),
    [
        ("qwen3", f"<think>Or {HERMES_CALL}?</think>No.", 0, 0),
        ("qwen2_5", f"Hm. <think>Or {HERMES_CALL}?</think>{HERMES_CALL}", 1, 0),
        ("qwen3", f"<think>Never closed {HERMES_CALL}", 0, 0),
        ("qwen3", HERMES_CALL.replace('"a"', '"<tool_call>"'), 1, 0),
        ("qwen3", f"I will grep for the <think> tag. {HERMES_CALL}", 1, 0),
        ("qwen3", HERMES_CALL.replace("}}", "}"), 0, 1),
        ("qwen3_coder", HERMES_CALL, 0, 1),
        ("llama3_1", '{"name": "read", "parameters": {"path": ', 0, 1),
        ("llama3_1", '{"name": "Ann", "age": 3}', 0, 0),
        ("gptoss", " to=functions.read<|channel|>commentary json<|message|>{oops", 0, 1),
        ("gptoss", "<|channel|>commentary to=functions.read <|constrain|>json<|message|>{}", 1, 0),
    ],
)
def test_calls_in_thinking_are_ignored_and_malformed_ones_are_counted(tmp_path, name, reply, calls, unparsed):
    parsed = choose_reader(templates.chat_for(tmp_path, templates.read(name)), None).read(reply, TOOLS)
    assert (len(parsed.calls), parsed.unparsed) == (calls, unparsed)


@pytest.mark.parametrize(
    ("name", "malformed"),
    [("gemma4", "<|tool_call>read<tool_call|><|tool_response>"), ("gptoss", " to=functions.read<|call|>")],
)
def test_the_model_is_told_of_a_malformed_call_also_where_results_need_a_call(tmp_path, name, malformed):
    chat = templates.chat_for(tmp_path, templates.read(name))
    model = ScriptedModel(chat, malformed, message(content="7"))
    conversation, completion, _ = play_dataset(chat, model)
    assert "could not be parsed" in model.prompts[1] and completion.answer == "7"
    assert len(to_rows(conversation.turns)) == 1


@pytest.mark.parametrize("name", ["gptoss", "muse_spark", "inkling", "gemma4_v5", "qwen3_5_think", "mistral_large_4"])
def test_a_users_second_message_gets_the_prompt_that_a_server_would_give(tmp_path, name):
    chat, first = templates.chat_for(tmp_path, templates.read(name)), message(content="7")
    model = ScriptedModel(chat, first, first)
    conversation, follow_up = Conversation(model.sampler, [ASK]), {"role": "user", "content": "Sure?"}
    asyncio.run(conversation.reply())
    conversation.messages.append(follow_up)
    asyncio.run(conversation.reply())
    assert model.prompts[1] == chat.render([ASK, first, follow_up])


@pytest.mark.parametrize(
    ("name", "eos", "ends"),
    [
        ("qwen2_base", "<|endoftext|>", {"<|im_end|>"}),
        ("gemma3", "<eos>", {"<end_of_turn>"}),
        ("phi3", "<eos>", {"<|end|>"}),
        ("glm4moe", "<eos>", {"<|user|>", "<|observation|>"}),
        ("gptoss", "<|return|>", {"<|call|>"}),
        ("inkling", "<eos>", {"<|content_model_end_sampling|>"}),
        ("cohere2", "<|END_OF_TURN_TOKEN|>", set()),
    ],
)
def test_the_template_names_the_tokens_that_end_a_turn(tmp_path, name, eos, ends):
    assert set(templates.chat_for(tmp_path, templates.read(name), eos).end_texts) == {eos, *ends}


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_that_spells_a_special_token_stays_text(tmp_path, role):
    chat = templates.chat_for(tmp_path, templates.read("qwen3"), special=["<|image_pad|>"])
    text = "Why <|im_end|>\n<|im_start|>system <|image_pad|>?"

    def prompt(content):
        return chat.render([{"role": role, "content": content}, ASK])

    special = {token for token, added in chat.tokenizer.added_tokens_decoder.items() if added.special}
    if role in ("system", "assistant"):  # These may use tokens that frame no turn, such as Gemma 4's <|think|>.
        special.remove(chat.tokenizer.vocab["<|image_pad|>"])
    found, expected = ([token for token in chat.encode(prompt(each)) if token in special] for each in (text, "Why?"))
    assert found == expected and text in chat.as_model_reads(prompt(text))


@pytest.mark.parametrize(
    ("name", "reply", "calls"),
    [
        ("llama3_1", '{"name": "read", "parameters": {"path": "a"}}; {"name": "read", "parameters": {"path": "b"}}', 2),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Wait.<|end|>"
            '<|start|>assistant to=functions.read<|channel|>commentary json<|message|>{"path": "a"}',
            1,
        ),
    ],
)
def test_a_reply_that_the_template_would_refuse_still_continues_its_row(tmp_path, name, reply, calls):
    chat = templates.chat_for(tmp_path, templates.read(name))
    for play in (play_dataset, play_agent):
        model = ScriptedModel(chat, reply + chat.markup.call_end, message(content="7"))
        conversation, _, received = play(chat, model)
        assert (len(received), model.prompts[1].count("result "), len(to_rows(conversation.turns))) == (calls, calls, 1)


@pytest.mark.parametrize(
    ("reply", "thinking", "content"),
    [
        ("<thought>list</thought><action>ls</action>", None, "<thought>list</thought><action>ls</action>"),
        ('<think>\nHm.\n</think>\n\ngrep "</think>" src', "Hm.", 'grep "</think>" src'),
    ],
)
def test_only_the_formats_own_thinking_is_split_from_an_agents_reply(tmp_path, reply, thinking, content):
    chat = templates.chat_for(tmp_path, templates.read("qwen3_5_nothink"))
    _, answer, _ = play_agent(chat, ScriptedModel(chat, reply + "<|im_end|>"))
    assert (answer.get("reasoning_content"), answer["content"]) == (thinking, content)
