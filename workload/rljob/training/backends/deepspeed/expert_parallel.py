"""Expert parallelism under ZeRO-3, with the process groups, token exchange and gradient reduction of AutoEP.

The ranks form groups of adjacent ranks. Each rank of a group holds one contiguous range of every layer's experts, and
tokens travel to the ranks that hold their experts. ZeRO-3 shards each range across the ranks of other groups that hold
the same one.

AutoEP's own MoE block is not used. It has presets for few families, renames and splits the weights, and reimplements
the router. Here the model keeps its block, its router, its names and its code for the experts.

Tensor suffixes: T token, K expert chosen for a token, A assignment of a token to an expert, R assignment that this
rank has received, H hidden size.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.module_inject import auto_ep_layer
from deepspeed.utils import groups
from torch import Tensor, nn

from rljob.models import expert_layers
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# ZeRO-3 averages the gradient of a parameter with this placement over all ranks, and adds up its norm over the group.
EXPERT_PLACEMENT = "autoep_expert"
# How far rounding may move a token's output or gradient, relative to the norm.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05}
# An expert layer's `forward`. It takes tokens, the experts chosen for each, and those experts' weights.
ExpertsFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


def distribute(network: nn.Module, group_size: int, config: Json, device: torch.device) -> None:
    """Spreads the experts that rank 0 has loaded over each group of `group_size` ranks, and shards them. Collective.

    Only one layer's experts are on the device at a time. Refuses a model whose results change by being spread.
    """
    group_name = f"ep_size_{group_size}"
    groups._create_expert_and_data_parallel(group_size)
    group = groups._get_expert_parallel_group(group_name)
    for name, layer in expert_layers.find(network).items():
        layer.to(device)
        for parameter in layer.parameters():
            dist.broadcast(parameter.data, 0)
        inputs = _probe_inputs(layer)
        expected = _probe(layer, *inputs)

        layer.forward = functools.partial(_run_on_group, layer.forward, layer.num_experts, group)
        layer.num_experts //= group_size
        for parameter in expert_layers.stacks(layer):
            parameter.data = parameter.data.chunk(group_size)[group.rank()].clone()
            parameter.ds_zero_placement_family = EXPERT_PLACEMENT
            parameter.ds_zero_partition_group_name = group_name
            parameter.ds_zero_partition_process_group = groups._get_expert_data_parallel_group(group_name)
        _require_same_results(name, _probe(layer, *inputs), expected)
        deepspeed.zero.Init(module=layer, config_dict_or_path=config)


def is_spread(parameter: Tensor) -> bool:
    """Returns whether the parameter holds only this rank's range of a stack of experts."""
    return getattr(parameter, "ds_zero_placement_family", None) == EXPERT_PLACEMENT


def position(parameter: Tensor) -> tuple[int, int]:
    """Returns the index of this rank's range of the parameter, and the number of ranges. A dense parameter has one."""
    if not is_spread(parameter):
        return 0, 1
    group = _group_of(parameter)
    return group.rank(), group.size()


def join(parameter: Tensor, local: Tensor) -> Tensor:
    """Returns a value of all the parameter's experts, given that of this rank's range. Collective."""
    if not is_spread(parameter):
        return local
    group = _group_of(parameter)
    whole = local.new_empty((group.size() * len(local), *local.shape[1:]))
    dist.all_gather(list(whole.chunk(group.size())), local.contiguous(), group)
    return whole


@contextlib.contextmanager
def joined(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Gives parameters that ZeRO-3 has gathered the experts of all ranks, for reading. Collective."""
    local_values = {parameter: parameter.data for parameter in parameters if is_spread(parameter)}
    try:
        for parameter, local in local_values.items():
            parameter.data = join(parameter, local)
        yield
    finally:
        for parameter, local in local_values.items():
            parameter.data = local


def _group_of(parameter: Any) -> Any:
    return groups._get_expert_parallel_group(parameter.ds_zero_partition_group_name)


def _run_on_group(
    run_local: ExpertsFunction, experts: int, group: Any, hidden_TH: Tensor, chosen_TK: Tensor, weights_TK: Tensor
) -> Tensor:
    """Sends each token to the ranks that hold its experts, and returns the weighted sum of their outputs."""
    tokens, experts_per_token = chosen_TK.shape
    local_experts = experts // group.size()
    plan = auto_ep_layer.compute_split_plan(chosen_TK.long(), experts, group.size(), local_experts, group)
    order_A = chosen_TK.flatten().argsort(stable=True)
    # Each rank sends its tokens in the order of their experts, so the counts tell which expert each one is for.
    expert_ids = torch.arange(local_experts, device=hidden_TH.device).repeat(group.size())
    chosen_R = expert_ids.repeat_interleave(plan.local_counts_by_source.flatten(), output_size=sum(plan.output_splits))

    exchange = functools.partial(auto_ep_layer._AllToAllV.apply, group)
    # One name for each stage of the tokens, so that the previous stage's copy is freed at once.
    states = exchange(hidden_TH[order_A // experts_per_token], plan.input_splits, plan.output_splits)
    states = _run_received(run_local, states, chosen_R)
    states = exchange(states, plan.output_splits, plan.input_splits)
    states = states[order_A.argsort()].view(tokens, experts_per_token, -1)
    output_TH: Tensor = (states * weights_TK[..., None]).sum(dim=1)
    return output_TH.to(hidden_TH.dtype)


def _run_received(run_local: ExpertsFunction, hidden_RH: Tensor, chosen_R: Tensor) -> Tensor:
    """Returns each received token's output from the one local expert that it was sent to."""
    received = len(chosen_R)
    if not received:
        # Without a token the weights would get no gradient, and this rank would miss collectives of the backward pass.
        padded = nn.functional.pad(hidden_RH, (0, 0, 0, 1))
        return _run_received(run_local, padded, chosen_R.new_zeros(1))[:0]
    return run_local(hidden_RH, chosen_R[:, None], hidden_RH.new_ones(received, 1))


def _probe_inputs(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns random tokens that differ between ranks, with a routing that is uneven and reaches every expert."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    experts = layer.num_experts
    hidden_TH = torch.randn(experts, expert_layers.token_width(layer), generator=generator)
    first_T = torch.randperm(experts, generator=generator)
    second_T = torch.randint(experts, (experts,), generator=generator)
    weights_TK = 0.5 + torch.rand(experts, 2, generator=generator)
    like: Tensor = layer.down_proj
    return hidden_TH.to(like), torch.stack([first_T, second_T], dim=1).to(like.device), weights_TK.to(like)


def _probe(layer: Any, hidden_TH: Tensor, chosen_TK: Tensor, weights_TK: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the layer's output, and the gradient of its squared norm at the tokens."""
    hidden_TH = hidden_TH.detach().requires_grad_()
    output_TH = layer(hidden_TH, chosen_TK, weights_TK)
    [gradient_TH] = torch.autograd.grad(output_TH, hidden_TH, output_TH.detach())
    return output_TH.detach(), gradient_TH


def _require_same_results(name: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Refuses the model, on every rank, if any token's result on any rank differs by more than rounding."""
    differs = torch.zeros((), dtype=torch.int32, device=results[0].device)
    for result_TH, expected_TH in zip(results, expected, strict=True):
        error_T = (result_TH.float() - expected_TH.float()).norm(dim=1)
        is_close_T = error_T <= TOLERANCES[expected_TH.dtype] * expected_TH.float().norm(dim=1)
        differs |= ~is_close_T.all()
    dist.all_reduce(differs, dist.ReduceOp.MAX)
    if differs:
        raise Refusal(
            Reason.INVALID_MODEL,
            f"spec.trainer.expertParallel: the experts of {name.removeprefix('model.')} give other results across "
            "ranks than the model's own code gives on one rank. Remove that field.",
        )
