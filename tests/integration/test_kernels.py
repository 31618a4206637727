"""The fused kernels and their start-up check on a CPU, where Triton's interpreter runs Liger's kernels."""

import contextlib
import os
import sys
import types
from unittest import mock

import pytest
import torch

from rljob.algorithms.distribution import Distribution
from rljob.training import chunked_head
from rljob.training.chunked_head import TokenScorer, score_chunks
from rljob.training.kernels import attention, head
from rljob.training.kernels.base import is_correct, relative_error
from tests.support import model_configs, reference, tiny
from tests.support import ranks as processes

CPU = torch.device("cpu")


def interpret_kernels(group_rank):
    """Sets up a rank's process to use the fused kernels on its CPU."""
    os.environ.update(TRITON_INTERPRET="1", TORCH_COMPILE_DISABLE="1")
    import numpy as np
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from triton.runtime import interpreter

    from rljob.training import rehearsal
    from rljob.training.kernels import layers

    rehearsal.FUSED_KERNEL_DEVICES = ("cpu",)
    layers.NORM_CHECK_ELEMENTS = 256
    layers.CHECK_TOKENS = 5
    # The interpreter has no CUDA math library, and leaves a float argument a Python float.
    rms_norm.rsqrt = lambda value: tl.rsqrt(value)
    convert = interpreter._implicit_cvt

    def convert_floats(value):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = convert_floats


@pytest.fixture(scope="module")
def rank():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"), contextlib.closing(processes.Ranks(1)) as started:
        started.run(interpret_kernels)
        yield started


def kernels_in_use(group_rank):
    return {kernel.name for kernel in processes.process_state["rank"].trainers["policy"].network.kernels}


def train_and_compare(rank, folder):
    """Takes a step, holds its gradient against the model's own, and returns the notices and the kernels in use."""
    batch = reference.episodes(folder, [0.05, -0.02], noise=0)
    notices = rank.start(reference.config(folder, zero=3, gradient_checkpointing=True))
    assert rank.learn(batch)["mismatch"] < 1e-6
    reference.assert_close(rank.gradient(), reference.expected_gradient(folder, batch)[0])
    return notices, rank.run(kernels_in_use)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "prefix", "others", "refused"),
    [
        ("qwen3", "Qwen3", ["Qwen3MLP"], None),
        # Its norms add 1 to their weights, and its feed-forward network has GELU.
        ("gemma3_text", "Gemma3", [], None),
        # It rotates neighbouring elements, and not the two halves of a head.
        ("ernie4_5", "Ernie4_5", ["Ernie4_5MLP"], "the rotary embedding of Ernie4_5Attention"),
    ],
)
def test_a_step_with_the_kernels_has_the_models_own_gradient(rank, tmp_path, kind, prefix, others, refused):
    notices, kernels = train_and_compare(rank, tiny.make_random(tmp_path, kind, num_hidden_layers=1))
    candidates = {f"{prefix}RMSNorm", f"the rotary embedding of {prefix}Attention", "the output head", *others}
    assert kernels == candidates - {refused}
    assert [refused in notice for notice in notices] == ([True] if refused else [])


def break_kernel(group_rank, only_in_the_model):
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    from rljob.training.kernels import layers

    def apply(gate, up):
        is_checked = gate.shape[1] == layers.CHECK_TOKENS
        return torch.nn.functional.silu(gate) * up if is_checked and only_in_the_model else gate * up

    mock.patch.object(LigerSiLUMulFunction, "apply", apply).start()


def mend_kernels(group_rank):
    mock.patch.stopall()


@pytest.mark.long
@pytest.mark.parametrize(
    ("only_in_the_model", "phrase", "kernels_left"),
    [(False, "The fused kernel for LlamaMLP fails", 3), (True, "The fused kernels fail on this model", 0)],
)
def test_a_wrong_kernel_stays_off_with_a_notice(rank, tmp_path, only_in_the_model, phrase, kernels_left):
    rank.run(break_kernel, only_in_the_model)
    try:
        [notice], kernels = train_and_compare(rank, tiny.make_random(tmp_path, "llama", num_hidden_layers=1))
    finally:
        rank.run(mend_kernels)
    assert phrase in notice and len(kernels) == kernels_left


def use_a_kernel_that_fails_on_the_last_rank(group_rank):
    from rljob.training import rehearsal

    kernels = [mock.Mock(**{"error.return_value": error}) for error in (0.0, float(group_rank.rank))]
    kernels[0].name, kernels[1].name = "sound", "unsound"
    network = processes.process_state["rank"].trainers["policy"].network
    network.candidate_kernels = kernels
    rehearsal._use_correct_kernels(network)
    return kernels_in_use(group_rank)


def test_a_kernel_that_fails_on_one_rank_is_off_on_all(ranks, tiny_model):
    ranks(2).start(reference.config(tiny_model))
    assert ranks(2).run(use_a_kernel_that_fails_on_the_last_rank) == {"sound"}


def head_error(scorer, tokens, vocabulary=300):
    torch.manual_seed(0)
    targets = torch.randint(vocabulary, (tokens,))
    inputs = [torch.randn(tokens, 16), torch.randn(vocabulary, 16), torch.randn(vocabulary)]
    return relative_error(
        lambda *tensors: head.fused_score_chunks(*tensors, targets, scorer),
        lambda *tensors: score_chunks(*tensors, targets, scorer),
        inputs,
    )


@pytest.mark.parametrize("entropy_gradient", [False, True])
@pytest.mark.parametrize(
    "distribution", [Distribution(), Distribution(0), Distribution(0.7, top_p=0.9), Distribution(1.3, 20, 0.8)]
)
def test_the_fused_heads_formulas_are_those_of_autograd(monkeypatch, distribution, entropy_gradient):
    monkeypatch.setitem(chunked_head.CHUNK_LOGITS, "cpu", 7 * 300)
    monkeypatch.setattr(head, "_compile", lambda function: function)
    assert head_error(TokenScorer(distribution, entropy_gradient), tokens=22) < 1e-5


@pytest.mark.long
def test_the_head_is_compiled_once_for_all_sizes_and_distributions(monkeypatch):
    monkeypatch.setitem(chunked_head.CHUNK_LOGITS, "cpu", 7 * 300)
    assert head_error(TokenScorer(Distribution(), False), tokens=7) < 1e-5
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (1, 2, 15, 24):
            assert head_error(TokenScorer(Distribution(0.7, top_p=0.9), True), tokens) < 1e-5


def test_the_backward_pass_does_not_search_for_the_nucleus_again(monkeypatch):
    monkeypatch.setitem(chunked_head.CHUNK_LOGITS, "cpu", 7 * 300)
    monkeypatch.setattr(head, "_compile", lambda function: function)
    with mock.patch.object(Distribution, "cutoffs", autospec=True, side_effect=Distribution.cutoffs) as cutoffs:
        head_error(TokenScorer(Distribution(top_p=0.9), True), tokens=21)
    assert cutoffs.call_count == 2 * 3  # The two implementations, and the chunks of each.


@pytest.mark.parametrize(
    ("query_lens", "key_lens", "expected"),
    [
        ([16383], [16383], True),
        ([30000, 29000], [30000, 30500], True),
        ([7168, *[64] * 16], [7168, *[64] * 16], False),
        ([800] * 10, [800] * 10, False),
        ([9000, 200, 200], [9000, 9100, 9100], False),
        ([4096, *[20] * 200], [4096, *[20] * 200], False),
    ],
)
def test_cudnn_takes_long_rows_that_share_little(query_lens, key_lens, expected):
    assert attention.is_cudnn_faster(query_lens, key_lens) == expected


def test_the_padding_for_cudnn_leaves_attention_unchanged(monkeypatch):
    kernel = attention.LongRowAttention(model_configs.config("Qwen3-0.6B", head_dim=8))
    assert not is_correct(kernel, CPU, torch.float32)  # A CPU has no cuDNN.
    monkeypatch.setattr(attention.attention, "sdpa_kernel", lambda _: contextlib.nullcontext())
    assert is_correct(kernel, CPU, torch.float32)


def test_a_kernel_that_differs_from_the_plain_code_is_not_correct(monkeypatch):
    """The planted kernel leaves the padding before the queries out, so that they see too few keys."""
    monkeypatch.setattr(attention.attention, "sdpa_kernel", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(
        attention, "pad", lambda tensor, sizes: torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, sum(sizes)))
    )
    kernel = attention.LongRowAttention(model_configs.config("Qwen3-0.6B", head_dim=8))
    assert kernel.error(CPU, torch.float32) > 0.1
    assert not is_correct(kernel, CPU, torch.float32)


def test_a_broken_flash_attention_3_is_not_left_active(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", types.ModuleType("flash_attn_interface"))
    kernel = attention.FlashAttention3(model_configs.config("Qwen3-0.6B", head_dim=8))
    assert not is_correct(kernel, CPU, torch.float32)
    assert torch.nn.attention.current_flash_attention_impl() is None


@pytest.mark.parametrize(
    ("generation", "has_flash_attention_3", "expected"),
    [
        (None, True, []),
        (8, True, []),
        (9, False, [attention.LongRowAttention]),
        (9, True, [attention.FlashAttention3]),
        (10, True, [attention.LongRowAttention]),
        (12, False, []),
    ],
)
def test_each_gpu_is_offered_its_fastest_attention(monkeypatch, generation, has_flash_attention_3, expected):
    monkeypatch.setattr(attention, "_generation", lambda _: generation)
    monkeypatch.setattr(attention, "find_spec", lambda _: has_flash_attention_3)
    assert [type(kernel) for kernel in attention.find(model_configs.config("Qwen3-0.6B"), CPU)] == expected
