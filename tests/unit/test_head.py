import torch

from rljob.models.head import logits


def test_logits_from_bf16_are_as_exact_as_in_fp32_and_have_the_same_gradient():
    torch.manual_seed(0)
    hidden, weight, bias = (
        torch.randn(*shape).bfloat16().requires_grad_() for shape in ((3, 5, 64), (100, 64), (100,))
    )
    found, exact = (
        logits(hidden, weight, bias),
        torch.nn.functional.linear(hidden.float(), weight.float(), bias.float()),
    )
    assert (found - exact).abs().max() < 1e-3 < 0.03 < (exact.bfloat16() - exact).abs().max()
    gradients = [torch.autograd.grad(output.logsumexp(-1).sum(), (hidden, weight, bias)) for output in (found, exact)]
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm()
