"""Observes which experts a mixture of experts really uses, at the input of its experts and apart from the product."""

import asyncio
import contextlib
import dataclasses

import numpy as np
import torch

from rljob.algorithms.distribution import Distribution
from rljob.episodes import ModelInput, Row, Trajectory, Turn, to_rows
from rljob.inference.engine import Decoding, SampleRequest
from tests.support import ranks, reference, tiny

DECODING = Decoding(Distribution(reference.TEMPERATURE), 4, returns_experts=True)
# Wide enough that a random router's choice says little about another's.
QWEN3_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def make_model(folder):
    """Saves a Qwen3-MoE that normalises its gate weights, with heads that vLLM's CPU kernels can run."""
    tiny.make_tokenizer().save_pretrained(folder)
    return tiny.make_random(folder, "qwen3_moe", hidden_size=64, head_dim=32, norm_topk_prob=True, **QWEN3_MOE)


@contextlib.contextmanager
def experts_used(model):
    """Yields a list that receives the layer, and the sorted experts of each token, for each call of any experts."""
    calls = []
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                layer = int(name.partition("layers.")[2].partition(".")[0])

                def record(_module, arguments, layer=layer):
                    calls.append((layer, arguments[1].sort().values.cpu().numpy()))

                stack.enter_context(module.register_forward_pre_hook(record))
        yield calls


def own_routing(model, row):
    """Returns the experts that a plain model chooses for the row's input, by layer."""
    with experts_used(model) as calls, torch.no_grad():
        model(torch.tensor(row.input_T).long()[None])
    return dict(calls)


def episodes(engine, rewards, run=asyncio.run, prompt_tokens=9):
    """Samples an episode of two turns for each reward. All have the same prompt."""

    async def sample(seed):
        prompt = ModelInput(tuple(range(20, 20 + prompt_tokens)))
        first = Turn.create(prompt, await engine.generate(SampleRequest(prompt, DECODING, seed)))
        prompt = ModelInput((*first.tokens, 7, 8, 9 + seed))
        reply = await engine.generate(SampleRequest(prompt, DECODING, seed, first.routed_length))
        [row] = to_rows([first, Turn.create(prompt, reply, first)])
        return Trajectory("a", (row,), (len(row.log_mu_N),), (rewards[seed],))

    async def together():
        return await asyncio.gather(*map(sample, range(len(rewards))))

    return run(together())


def rows_of(batch):
    return [row for episode in batch for row in episode.rows]


def with_experts(episode, experts_TLK):
    experts = () if experts_TLK is None else (experts_TLK,)
    return dataclasses.replace(episode, rows=(dataclasses.replace(episode.rows[0], experts=experts),))


def perturb_routers(model):
    """Adds noise to the routers' weights, as large as the weights themselves."""
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if name.endswith(("mlp.gate.weight", "router.weight")):
            parameter.data += parameter.std() * torch.randn(parameter.shape, generator=generator)
    return model


def perturb_the_trainers_routers(rank_group, folder):
    """Gives the ranks the weights of the model in `folder`, with perturbed routers. Returns that model."""
    model = perturb_routers(reference.load(folder))
    rank_group.run(_set_weights, {name: parameter.detach().numpy() for name, parameter in model.named_parameters()})
    return model


def _set_weights(group_rank, weights):
    rank = ranks.process_state["rank"]
    trainer = rank.trainers["policy"]
    for name, parameter in trainer.network.saved_module.named_parameters():
        rank._backend.write_state(parameter, "weights", torch.from_numpy(weights[name]))
    trainer.reset_optimizer(0)


def learn_and_observe(group_rank, batch):
    """Trains this process's rank. Returns the step's metrics, and each call of experts with the rows of its pass."""
    rank = ranks.process_state["rank"]
    policy = rank.trainers["policy"].network
    passes = []
    with (
        experts_used(policy.model) as calls,
        policy.register_forward_pre_hook(lambda _, inputs: passes.append((len(calls), inputs[0]))),
    ):
        metrics = rank.learn([batch], 1).metrics
    ends = [start for start, _ in passes[1:]] + [len(calls)]
    return metrics, [(rows, calls[start:end]) for (start, rows), end in zip(passes, ends, strict=True)]


def share_routed_as_the_engine_did(passes):
    """Returns the share of tokens that went to the engine's experts, over all calls of experts in `learn_and_observe`.

    It expects a row to share a prefix with the one before for as long as their tokens and their routing are the same.
    """
    agreements = []
    for rows, calls in passes:
        if rows[0].experts_TLK is None:  # A rank without rows runs a placeholder.
            continue
        expected_TLK = np.concatenate(
            [row.experts_TLK[_shared_length(row, before) :] for row, before in zip(rows, [None, *rows], strict=False)]
        )
        agreements += [(experts_TK == expected_TLK[:, layer]).all(-1) for layer, experts_TK in calls]
    return np.concatenate(agreements).mean()


def _shared_length(row: Row, before: Row | None):
    length = 0
    while (
        before
        and length < min(len(row.input_T) - 1, len(before.input_T))
        and row.input_T[length] == before.input_T[length]
        and (row.experts_TLK[length] == before.experts_TLK[length]).all()
    ):
        length += 1
    return length


def expected_gradient(model, batch):
    """Returns the default loss's gradient for a Qwen3-MoE whose routers are rewritten to take each row's experts."""

    def route(router, layer, hidden_TH):
        experts_TK = torch.tensor(current["row"].experts_TLK[:, layer]).long()
        # The reference also reads a row's last token, from which nothing is predicted.
        experts_TK = torch.cat([experts_TK, experts_TK[-1:]])
        logits_TE = hidden_TH @ router.weight.T
        gates_TK = logits_TE.softmax(-1).gather(1, experts_TK)
        return logits_TE, gates_TK / (gates_TK.sum(-1, keepdim=True) if router.norm_topk_prob else 1), experts_TK

    current = {}
    for number, layer in enumerate(model.model.layers):
        router = layer.mlp.gate
        router.forward = lambda hidden, router=router, number=number: route(router, number, hidden)
    total = 0
    for episode in batch:
        [current["row"]] = episode.rows
        total += reference.loss(model, [episode]) * reference.tokens([episode])
    return reference.gradient(model, total / reference.tokens(batch))[0]
