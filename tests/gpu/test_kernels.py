"""The fused kernels on a GPU, beside the plain code."""

import numpy as np
import pytest
import torch

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row
from rljob.training.chunked_head import TokenScorer, score_chunks
from rljob.training.kernels import attention
from rljob.training.kernels.base import relative_error
from rljob.training.kernels.head import fused_score_chunks
from tests.support import kernels, reference, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU")]
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "initializer_range": 0.05}


def rows_with_a_shared_prompt(prompt, replies):
    rng = np.random.default_rng(0)
    stem = rng.integers(250, size=prompt)
    return [Row.with_sampled_suffix([*stem, *rng.integers(250, size=reply)], reply) for reply in replies]


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_the_kernels_are_as_close_to_fp32_as_the_plain_code_is(tmp_path, kind):
    folder = tiny.make_random(tmp_path, kind, **SIZES, max_position_embeddings=16384)
    rows = rows_with_a_shared_prompt(300, [7800, 4700])
    policy = kernels.policy_for(folder, "cuda", torch.bfloat16)
    policy.recompute_activations()
    policy.pack(True, share=True)
    plain_scores, plain_gradients = kernels.scores_and_gradients(policy, rows)
    assert kernels.correct_kernels(policy) == policy.candidate_kernels
    policy.use_kernels(policy.candidate_kernels)
    assert attention.is_cudnn_faster([8099, 4699], [8099, 4999])
    fused_scores, fused_gradients = kernels.scores_and_gradients(policy, rows)

    policy.use_kernels([])
    policy.pack(False)
    results = [kernels.scores_and_gradients(policy.float(), [row]) for row in rows]
    scores = torch.cat([row_scores for row_scores, _ in results])
    gradients = {name: sum(row_gradients[name] for _, row_gradients in results) for name in plain_gradients}
    assert (fused_scores - scores).abs().mean() < 1.2 * (plain_scores - scores).abs().mean()
    reference.assert_close(plain_gradients, gradients, 0.05)
    reference.assert_close(fused_gradients, gradients, 0.05)


@pytest.mark.parametrize("distribution", [Distribution(), Distribution(0.7, top_p=0.9), Distribution(1.3, top_k=20)])
@pytest.mark.parametrize("tokens", [1, 884, 2000])
def test_the_fused_head_at_a_real_vocabulary(distribution, tokens):
    torch.manual_seed(0)
    inputs = [(torch.randint(-4, 5, (size, 128)) / 4).to("cuda", torch.bfloat16) for size in (tokens, 151936)]
    targets = torch.randint(151936, (tokens,), device="cuda")

    def with_scorer(function):
        return lambda hidden, weight: function(hidden, weight, None, targets, TokenScorer(distribution, True))

    fused, plain = with_scorer(fused_score_chunks), with_scorer(score_chunks)
    torch.testing.assert_close(fused(*inputs), plain(*inputs), atol=1e-3, rtol=0)
    assert relative_error(fused, plain, inputs) < 0.01
