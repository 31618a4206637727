"""Packed rows, shared prompts and chunked logits, against each model's own forward pass on one row at a time."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row
from rljob.training import attention, blockwise_attention, chunked_head, networks
from tests.support import families, reference, tiny

NOT_PACKED, NOT_SHARED, NOT_CHUNKED = "cannot be packed", "cannot share their prompts", "holds the logits"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "llama": ({}, []),
    "qwen2": ({"tie_word_embeddings": True}, []),
    "qwen3": ({}, []),
    "qwen3_moe": (EXPERTS, []),
    "mistral": ({"sliding_window": 5}, []),
    "gemma3_text": ({"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}, []),
    # Its convolutions would carry one row's state into the next.
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, [NOT_PACKED]),
    # Its linear attention starts afresh in each packed row.
    "qwen3_5_text": (
        families.QWEN3_5 | {"head_dim": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
        [NOT_SHARED],
    ),
    # These two need their own attention code.
    "gemma2": ({"attn_logit_softcapping": 2.0, "final_logit_softcapping": None}, [NOT_PACKED]),
    "gpt_oss": ({"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}, [NOT_PACKED]),
    # Its layers do not pass on the arguments that packed attention needs.
    "nemotron": ({}, [NOT_PACKED]),
    # It scales its logits after the head.
    "granite": ({"logits_scaling": 4.0}, [NOT_CHUNKED]),
}


@pytest.mark.parametrize(("kind", "zero"), [*((kind, 3) for kind in MODELS), ("qwen3_moe", 2)])
def test_a_step_on_two_ranks_has_the_models_own_gradient(ranks, tmp_path, kind, zero):
    changes, expected_notices = MODELS[kind]
    folder = tiny.make_random(tmp_path, kind, **changes)
    batch = reference.episodes(folder, [0.05, -0.02, 0.03], noise=0) + reference.episodes_with_shared_prefixes(
        folder, [-0.04, 0.01, 0.02, -0.01] * 3
    )
    notices = ranks(2).start(reference.config(folder, zero=zero, gradient_checkpointing=True))
    metrics = ranks(2).learn(batch)

    assert metrics["mismatch"] < 1e-6
    reference.assert_close(ranks(2).gradient(), reference.expected_gradient(folder, batch)[0])
    assert len(notices) == len(expected_notices) and all(map(str.__contains__, notices, expected_notices))
    [part] = ranks(2).call("export_parts")
    exported, original = safetensors.torch.load(ranks(2).call("dump", part)), folder / "model.safetensors"
    torch.testing.assert_close(exported, safetensors.torch.load_file(original), rtol=0, atol=1.01e-3)


@pytest.mark.parametrize("kind", ["qwen3_moe", "lfm2"])
def test_rounding_in_bf16_neither_hides_a_leak_nor_passes_for_one(ranks, tmp_path, kind):
    changes, expected = MODELS[kind]
    assert len(ranks(1).start(reference.config(tiny.make_random(tmp_path, kind, **changes), bf16=True))) == len(
        expected
    )


def test_no_more_than_a_chunk_of_logits_is_ever_kept(tiny_model, monkeypatch):
    model, rows = reference.load(tiny_model), [episode.rows[0] for episode in reference.episodes(tiny_model, [1] * 8)]
    expected, _ = reference.gradient(model, sum(reference.log_pi(model, row).sum() for row in rows))
    vocabulary, kept = model.config.vocab_size, []
    monkeypatch.setitem(chunked_head.CHUNK_LOGITS, "cpu", 5 * vocabulary)
    policy = networks.Policy(
        reference.load(tiny_model), torch.device("cpu"), Distribution(reference.TEMPERATURE), False
    )
    policy.pack(True)

    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved) or saved, lambda saved: saved):
        log_pi = policy(rows)[:, 0]

    logits = {
        tensor.data_ptr(): len(tensor)
        for tensor in kept
        if tensor.shape[-1:] == (vocabulary,) and tensor.is_contiguous()
    }
    assert 0 < sum(logits.values()) <= 5 < len(log_pi) / 5
    reference.assert_close(reference.gradient(policy.model, log_pi.sum())[0], expected)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_what_rows_share_is_computed_once_also_in_blocks(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(attention, "QUERY_BLOCK_SIZE", 3)
    folder, read = tiny.make_random(tmp_path, kind, **MODELS[kind][0]), []
    rows = sorted(
        (episode.rows[0] for episode in reference.episodes_with_shared_prefixes(folder, [1] * 12)),
        key=lambda row: row.input_T.tobytes(),
    )
    model = reference.load(folder)
    expected_N = torch.cat([reference.log_pi(model, row) for row in rows])
    policy = networks.Policy(reference.load(folder), torch.device("cpu"), Distribution(reference.TEMPERATURE), False)
    policy.pack(True, share=True)
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))

    torch.testing.assert_close(found_N := policy(rows)[:, 0], expected_N, rtol=1e-4, atol=1e-4)
    reference.assert_close(
        reference.gradient(policy.model, found_N.sum())[0], reference.gradient(model, expected_N.sum())[0]
    )
    beginnings = {tuple(row.input_T[: end + 1]) for row in rows for end in range(len(row.input_T))}
    assert len(beginnings) <= read[0] < len(beginnings) + len(rows) < sum(map(len, rows)) * 0.7


WITH_GPU_KERNELS = """
import sys, types, torch
def kernel(*arguments, **options):
    raise RuntimeError("0 active drivers")
sys.modules["fla"] = types.SimpleNamespace(__spec__=object(), ops=types.SimpleNamespace(
    gated_delta_rule=types.SimpleNamespace(chunk_gated_delta_rule=kernel, fused_recurrent_gated_delta_rule=kernel)))
from transformers import AutoModelForCausalLM
from rljob.models import files, network
try:
    AutoModelForCausalLM.from_pretrained(sys.argv[1])(torch.tensor([[1, 2]]))
except RuntimeError as error:
    print(error)
print(network.load(files.ModelFiles(sys.argv[1]), False)(torch.tensor([[1, 2]])).logits.shape[1])
"""


@pytest.mark.long
def test_linear_attention_runs_on_a_cpu_in_the_image_that_has_its_gpu_kernels(tmp_path):
    folder = families.FAMILIES["Qwen3.5"].save(tmp_path)
    done = subprocess.run([sys.executable, "-c", WITH_GPU_KERNELS, folder], capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == ["0 active drivers", "2"], done.stderr


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_a_models_own_attention_code_runs_in_blocks_that_keep_no_scores(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(blockwise_attention, "QUERY_BLOCK_SIZE", 7)
    folder, row = tiny.make_random(tmp_path, kind, **MODELS[kind][0]), Row.with_sampled_suffix(range(24), 20)
    model = reference.load(folder)
    expected, _ = reference.gradient(model, reference.log_pi(model, row).sum())
    policy = networks.Policy(reference.load(folder), torch.device("cpu"), Distribution(reference.TEMPERATURE), False)
    policy.unpacked_attention = blockwise_attention.IMPLEMENTATION_NAME
    policy.pack(False)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved) or saved, lambda saved: saved):
        log_pi = policy([row])[:, 0]
    heads = model.config.num_attention_heads
    assert not [tensor.shape for tensor in kept if tensor.shape[:2] == (1, heads) and tensor.shape[-1] > 16]
    reference.assert_close(reference.gradient(policy.model, log_pi.sum())[0], expected)
