"""The preflight's checks of a model: its tokenizer, its chat template, its files and the settings that change it."""

import asyncio
import json
import shutil
import string
from importlib.util import find_spec
from pathlib import Path

import pytest
import safetensors.torch
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Reply
from rljob.inference.engine import Decoding
from rljob.jobs.language import report
from rljob.models import preparation, tokenizer
from rljob.models.chat import ChatTokenizer
from rljob.rewards import regex
from rljob.rollout.engine_router import EngineClient
from rljob.rollout.worker import GroupRequest, RolloutConfig, RolloutWorker
from rljob.storage import export
from rljob_api.errors import Refusal
from rljob_api.spec import ModelSpec
from tests.support import jobs, templates
from tests.support.families import FAMILIES

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CODE = "def add(a, b):\n    return a + b"


@pytest.fixture
def plan_for(check):
    """Runs the preflight on a model of a family, whose tokenizer may have another template and more tokens."""

    def run(
        family="Llama 3", template=CHATML, special=(), prompt="Question", rewards=("exact",), model=None, **changes
    ):
        folder = check.folder / "model"
        if not folder.exists():
            FAMILIES[family].save(folder)
            templates.make_tokenizer(template, "<|endoftext|>", special).save_pretrained(folder)
        rows = [{"prompt": f"{number}. {prompt}", "answer": "7"} for number in range(9)]
        environment = jobs.environment(
            path=check.rows("a.jsonl", rows),
            rewards=[{"function" if ":" in name else "name": name} for name in rewards],
        )
        return check(environment, model={"name": str(folder)} | (model or {}), **changes)

    run.folder = check.folder / "model"
    return run


def play(plan, *scripts):
    """Plays the first task once with each text that a model would go on to write, cut as an engine cuts it."""

    async def group():
        remaining = list(scripts)

        async def generate(request):
            tokens = plan.chat.encode(remaining.pop(0))
            end = next(index for index, token in enumerate(tokens) if token in request.decoding.end_tokens)
            return Reply(tuple(tokens[: end + 1]), (0.0,) * (end + 1), "stop", 0)

        worker = RolloutWorker(RolloutConfig(plan.spec, plan.model, 2048, plan.bundle), [EngineClient(generate)])
        await worker.open()
        try:
            decoding = Decoding(Distribution(), 300, plan.chat.end_tokens, tuple(plan.spec.sampling.stop))
            return await worker.run_group(GroupRequest(plan.splits["sums"].train[0], len(scripts), decoding, 0))
        finally:
            await worker.close()

    return asyncio.run(group())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("template", "start", "end", "final"),
    [
        (CHATML, "<think>", "</think>", "<|im_end|>"),
        (CHATML, "[THINK]", "[/THINK]", "<|im_end|>"),
        (CHATML, "<|channel>thought\n", "<channel|>", "<|im_end|>"),
        (
            CHATML,
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            "<|im_end|>",
        ),
        # Only the template shows these marks.
        (
            templates.read("muse_spark"),
            " to=self<|message|>",
            "<|eom|><|start|>assistant to=user<|message|>",
            "<|eot|>",
        ),
    ],
    ids=["think", "magistral", "gemma4", "gpt-oss", "muse"],
)
def test_rewards_score_the_answer_and_not_a_guess_in_the_thinking(check, plan_for, template, start, end, final):
    check.write(
        "code/parts.py",
        """
        def apart(completion, completion_answer, completion_thinking, row):
            assert completion.endswith(completion_answer) and completion_thinking in completion
            return completion_answer == row["answer"] and completion_thinking in ("", r"Is it \\boxed{3}? No.")
        """,
    )
    special = templates.SPECIAL.findall(start + end)
    plan = plan_for(template=template, special=special, rewards=("math", "exact", "parts:apart"))
    right, wrong = play(
        plan, *(rf"{start}Is it \boxed{{{guess}}}? No.{end}{answer}{final}" for guess, answer in ("37", "73"))
    )
    assert (list(right.episode.parts.values()), list(wrong.episode.parts.values())) == ([1, 1, 1], [0, 0, 0])


@pytest.mark.parametrize("stop", [[], ["<|im_end|>"]])
def test_a_reply_ends_where_the_template_closes_a_turn_and_so_does_the_exported_model(plan_for, stop):
    plan = plan_for(sampling={"maxNewTokens": 8, "stop": stop})
    [rollout] = play(plan, "7<|im_end|>\n<|im_start|>user\nAnd 4 + 4?<|im_end|>\n<|im_start|>assistant\n8<|endoftext|>")
    assert (rollout.episode.messages[-1]["content"], rollout.episode.reward) == ("7", 1)
    generation_config = json.loads(export._with_end_tokens(b'{"top_k": 2}', plan.chat))
    ends = plan.chat.tokenizer.convert_ids_to_tokens(generation_config["eos_token_id"])
    assert (ends, generation_config["top_k"]) == (["<|endoftext|>", "<|im_end|>"], 2)


def test_an_end_token_that_only_the_generation_config_names_ends_a_reply(plan_for):
    token = plan_for(special=["<|done|>"]).chat.tokenizer.vocab["<|done|>"]
    edit_json(plan_for.folder / "generation_config.json", eos_token_id=token)
    assert play(plan_for(), "7<|done|>8<|im_end|>")[0].episode.reward == 1


def test_a_quoted_token_stays_text_and_a_rendered_prompt_is_refused(plan_for):
    plan = plan_for(prompt="Why compare with <|im_end|> here?")
    [turn] = play(plan, "7<|im_end|>")[0].turns
    prompt = plan.chat.tokenizer.convert_ids_to_tokens(turn.tokens[: turn.prompt_length].tolist())
    assert (prompt.count("<|im_start|>"), prompt.count("<|im_end|>")) == (2, 1)
    assert "Why compare with <|im_end|> here?" in report.describe(plan).environments[0]["sample"]["rendered"]

    rendered = "<|im_start|>user\nWhat is 3 + 4?<|im_end|>\n<|im_start|>assistant\n"
    with pytest.raises(Refusal, match=r"already rendered.*messages\[-1\].content"):
        plan_for(prompt=rendered)
    plan = plan_for(prompt=rendered, model={"chatTemplate": "{{ messages[-1].content }}"})
    assert plan.chat.encode(plan.checks["sums"].rendered).count(plan.chat.tokenizer.vocab["<|im_start|>"]) == 2


def test_the_ids_are_those_of_tokenizer_json_whatever_class_is_named(plan_for, tmp_path):
    plan_for()
    edit_json(plan_for.folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    expected = Tokenizer.from_file(str(plan_for.folder / "tokenizer.json")).encode(CODE).ids
    assert AutoTokenizer.from_pretrained(plan_for.folder).encode(CODE, add_special_tokens=False) != expected

    plan = plan_for(prompt=CODE)
    assert (plan.chat.encode(CODE), plan.chat.decode(expected)) == (expected, CODE)
    exported = tmp_path / "exported"
    exported.mkdir()
    for name, content in export._tokenizer_files(plan.chat).items():
        (exported / name).write_bytes(content)
    AutoConfig.from_pretrained(plan_for.folder).save_pretrained(exported)
    with tokenizer.corrected_copy(plan_for.folder, False) as for_vllm:
        for folder in (exported, for_vllm):
            assert AutoTokenizer.from_pretrained(folder).encode(CODE, add_special_tokens=False) == expected


def test_check_shows_what_the_tokenizer_does_to_a_prompt(plan_for):
    plan_for()
    edit_json(plan_for.folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert "0. question" in report.describe(plan_for()).environments[0]["sample"]["rendered"]


def test_tokens_need_embeddings_unless_no_prompt_can_have_them(plan_for):
    plan_for(special=[f"<|unused{number}|>" for number in range(99)])
    FAMILIES["Llama 3"].save(plan_for.folder, vocab_size=257)
    templates.make_tokenizer(CHATML).save_pretrained(plan_for.folder)
    with pytest.raises(Refusal, match=r"'<\|im_end\|>' with the id 258.*only 257 embeddings.*resize_token_embeddings"):
        plan_for()


def test_a_template_argument_must_be_read(plan_for):
    plan_for(template=templates.read("qwen3"), model={"chatTemplateArgs": {"enable_thinking": False}})
    with pytest.raises(Refusal, match=r"never reads enableThinking.*Did you mean enable_thinking"):
        plan_for(model={"chatTemplateArgs": {"enableThinking": False}})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: tensors.pop("model.layers.1.self_attn.q_proj.weight"), "lack 1 weights, such as .*q_proj"),
        (lambda tensors: tensors.update({"model.norm.weight": tensors["model.norm.weight"][:3]}), r"shape \[3\]"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(plan_for, damage, cause):
    plan_for()
    tensors = safetensors.torch.load((plan_for.folder / "model.safetensors").read_bytes())
    damage(tensors)
    safetensors.torch.save_file(tensors, plan_for.folder / "model.safetensors")
    with pytest.raises(Refusal, match=cause):
        plan_for()


def test_a_layer_that_lora_cannot_adapt_is_refused_by_name(plan_for):
    with pytest.raises(Refusal, match=r"no out_proj that can be adapted. It has .*in_proj"):
        plan_for("Nemotron-H", model={"lora": {"targetModules": ["out_proj"]}})


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3.5"])
def test_config_overrides_extend_the_context_and_keep_the_other_rope_settings(plan_for, family):
    with pytest.raises(Refusal, match="reads only 2048"):
        plan_for(family, model={"maxLength": 8000})
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    before = AutoConfig.from_pretrained(plan_for.folder).get_text_config().rope_parameters
    plan = plan_for(model={"maxLength": 8000, "configOverrides": {"rope_scaling": yarn}})
    after = AutoConfig.from_pretrained(plan.model.with_weights()).get_text_config().rope_parameters
    assert after == before | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    with pytest.raises(Refusal, match=r"no rope_scalling. Did you mean rope_scaling"):
        plan_for(model={"configOverrides": {"rope_scalling": yarn}})


def test_longrope_stays_on_its_short_table_by_default_and_on_its_long_one_beyond_that(check, plan_for):
    FAMILIES["Phi-3"].save(plan_for.folder, original_max_position_embeddings=256)
    assert plan_for().resolved.max_length == 256 and not check.notices
    rope = preparation.read_config(plan_for(model={"maxLength": 300}).model.with_weights())["rope_parameters"]
    assert rope["short_factor"] == rope["long_factor"] and "long factors at every length" in check.notices[0]


def test_a_quantisation_that_cannot_be_undone_is_refused_by_name(plan_for):
    plan_for()
    edit_json(plan_for.folder / "config.json", quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(Refusal, match="quantised with awq, which transformers cannot undo"):
        plan_for()


@pytest.mark.parametrize(("pattern", "score"), [(r"Answer: (\d+)", 0), (r"<think>.*Answer: (\d+)", 1), ("Maybe", 1)])
def test_a_pattern_captures_nothing_from_thinking_that_it_does_not_name(pattern, score):
    assert regex("<think>Maybe Answer: 4. No.</think>I do not know.", {"answer": "4"}, pattern) == score


def test_escaped_text_is_exact_with_a_tokenizer_that_puts_a_space_after_special_tokens(tmp_path):
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(["▁", *string.printable])}, []))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    core.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=CHATML).save_pretrained(tmp_path)
    AutoConfig.for_model("llama", eos_token_id=None).save_pretrained(tmp_path)
    chat, text = ChatTokenizer(tmp_path, ModelSpec(name="m")), "Is <s>old</s> valid HTML?"
    assert text in chat.as_model_reads(chat.render([{"role": "user", "content": text}]))


@pytest.mark.long
def test_a_mistral_model_with_its_own_tokenizer_file_uses_its_chat_template(tmp_path):
    shutil.copy(
        max((Path(find_spec("mistral_common").origin).parent / "data").glob("tekken*")), tmp_path / "tekken.json"
    )
    AutoConfig.for_model("mistral").save_pretrained(tmp_path)
    chat = ChatTokenizer(tmp_path, ModelSpec(name="m", chatTemplate=templates.read("mistral_v3")))
    tokens = chat.tokenizer.convert_ids_to_tokens(chat.encode(chat.render([{"role": "user", "content": "Hi"}])))
    assert "[INST]" in tokens and tokens[-1] == "[/INST]"
