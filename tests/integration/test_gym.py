"""PPO for Gymnasium and PettingZoo, without Ray."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from PIL import Image

from rljob.gym import export, fragments, observations, spaces
from rljob.gym.actions import ActionDistribution, SampledAction
from rljob.gym.features import RunningMeanStd
from rljob.gym.fragments import TransitionEnd
from rljob.gym.policy import ActorCritic, Policies
from rljob.gym.policy_mapping import PolicySpaces
from rljob_api.errors import Refusal
from rljob_api.spec import NetworkSpec
from tests.support import gym_envs
from tests.support.gym_loop import GymLoop, gym_environment

GAMMA, TRACE = 0.9, 0.5
CARTPOLE = {"name": "pole", "gymnasium": {"id": "CartPole-v1"}}


def values(loop, *observations):
    with torch.no_grad():
        return next(iter(loop.learner.policies.values()))([torch.tensor(observations).float()[:, None]])[1].tolist()


def gae(*errors):
    return [
        sum(error * (GAMMA * TRACE) ** far for far, error in enumerate(errors[start:])) for start in range(len(errors))
    ]


@pytest.mark.parametrize(
    ("settings", "reason", "goes_on"),
    [
        ({"config": {"ending": "terminated"}}, "terminated", False),
        ({"config": {"ending": "truncated"}}, "truncated", True),
        ({"config": {"length": 99}, "maxTurns": 3}, "maxTurns", True),
    ],
)
def test_only_termination_has_no_future_and_a_reset_is_no_transition(settings, reason, goes_on):
    loop = GymLoop(gym_environment("Counter", **settings), transitions=5)
    fragment, v = loop.collect(), values(loop, 0, 1, 2, 3)
    assert abs(v[3]) > 0.01
    first, second, third = (turn + 1 + GAMMA * v[turn + 1] - v[turn] for turn in range(3))
    expected = gae(first, second, third if goes_on else 3 - v[2]) + gae(first, second)
    assert fragments.advantages(fragment, 1, GAMMA, TRACE) == pytest.approx(expected, abs=1e-5)
    assert [(episode.reward, episode.stop_reason, episode.turns) for episode in loop.episodes] == [(6, reason, 3)]
    assert loop.collect().rewards_N.tolist() == [3, 1, 2, 3, 1]
    assert [episode.reward for episode in loop.episodes] == [6, 6]


@pytest.mark.parametrize(("fault", "phrase"), [("raise", "gym_envs.py:"), ("nan", "reward that is NaN")])
def test_a_fault_is_neither_a_reward_nor_an_end(fault, phrase):
    loop = GymLoop(gym_environment("Counter", config={"fault": fault}), transitions=8)
    fragment, v = loop.collect(), values(loop, 0, 1)
    assert [(episode.reward, phrase in episode.error) for episode in loop.episodes] == [(None, True)] * 4
    assert fragments.advantages(fragment, 1, GAMMA, TRACE)[::2] == pytest.approx(
        [1 + GAMMA * v[1] - v[0]] * 4, abs=1e-5
    )
    assert loop.train()["rowsTrained"] == 4


def test_agents_that_take_turns_come_and_go_each_get_their_own_rewards():
    loop = GymLoop(gym_environment("Turns", "pettingzoo"), transitions=7)
    fragment = loop.collect()
    [episode] = loop.episodes
    assert (episode.parts, episode.reward) == ({"early": 3, "steady": 30, "late": 300}, 111)
    assert fragment.rewards_N.tolist() == [1, 10, 2, 20, 300, 1, 0]
    assert fragment.ends_N.tolist() == [
        TransitionEnd.ROW,
        TransitionEnd.ROW,
        TransitionEnd.TERMINAL,
        TransitionEnd.CUT,
        TransitionEnd.CUT,
        TransitionEnd.CUT,
        TransitionEnd.UNKNOWN,
    ]
    assert fragment.next_rows_N[:2].tolist() == [2, 3]
    assert fragment.last_values_N[3:6] == pytest.approx(values(loop, 6, 5, 2), abs=1e-5)


@pytest.mark.parametrize(("policies", "reward"), [("shared", 2), ("separate", 4)])
def test_only_separate_policies_can_act_differently_on_the_same_observation(policies, reward):
    loop = GymLoop(gym_environment("Pair", "pettingzoo", policies=policies, maxTurns=4), evaluation={"episodes": 1})
    loop.train(4)
    assert (loop.evaluate(), len(loop.policy_mapping.policies)) == (reward, reward // 2)


def test_environments_share_a_step_by_their_weights():
    short, long = (
        gym_environment("Counter", config={"length": 1}),
        gym_environment("Counter", config={"length": 2}, concurrency=4),
    )
    loop = GymLoop(short, long | {"name": "long", "weight": 3}, long | {"name": "unseen", "weight": 0}, transitions=32)
    assert len(loop.collect().ends_N) == 32
    assert sorted(episode.environment for episode in loop.episodes) == ["counter"] * 8 + ["long"] * 12


EXPORTED = """
import sys, torch
sys.modules.update(dict.fromkeys(["rljob", "gymnasium", "tests"]))
batch = torch.load("batch.pt")
torch.save(torch.export.load("policy.pt2").module()(batch), "actions.pt")
"""


def test_every_kind_of_space_is_learned_and_the_export_acts_alike_in_plain_torch(tmp_path):
    loop = GymLoop(gym_environment("Mirror"), evaluation={"episodes": 64}, algorithm={"learningRate": 1e-3})
    assert loop.evaluate() < 0.7
    loop.train(25)
    assert loop.evaluate() > 0.95 and not [episode.error for episode in loop.episodes if episode.error]

    for name, content in export.files(loop.learner.policies, loop.policy_mapping, loop.spec.network).items():
        (tmp_path / name).write_bytes(content)
    envs = [gym_envs.Mirror() for _ in range(40)]
    space = envs[0].observation_space
    rows = [
        spaces.observation_arrays(space, spaces.leaves(space), env.reset(seed=seed)[0]) for seed, env in enumerate(envs)
    ]
    torch.save(
        spaces.unflatten(space, (torch.from_numpy(np.stack(leaf)) for leaf in zip(*rows, strict=True))),
        tmp_path / "batch.pt",
    )
    subprocess.run([sys.executable, "-c", EXPORTED], cwd=tmp_path, check=True)
    batches = spaces.flatten(envs[0].action_space, torch.load(tmp_path / "actions.pt"))
    actions = loop.learner.policies["agent"].actions_by_row(batches)
    assert np.mean([env.step(action)[1] for env, action in zip(envs, actions, strict=True)]) > 0.95


def test_probabilities_and_entropy_are_torchs_and_draws_follow_them():
    actions = ActionDistribution(gym.Tuple((gym.Discrete(2), gym.Box(-1, 1, (2,)), gym.Discrete(3))))
    actions.log_deviation_D.data = torch.tensor([-1.0, 0.5])
    outputs = torch.tensor([0.3, -2.0, 1.0, 0.0, -1.0, 0.5, 0.0]).expand(20_000, -1)
    draw = actions.draw(outputs, torch.Generator().manual_seed(0))
    normal = torch.distributions.Normal(outputs[:, :2], actions.log_deviation_D.exp())
    two, three = (torch.distributions.Categorical(logits=outputs[:, part]) for part in (slice(2, 4), slice(4, 7)))
    log_p = (
        normal.log_prob(draw.numbers_BD).sum(1)
        + two.log_prob(draw.choices_BK[:, 0])
        + three.log_prob(draw.choices_BK[:, 1])
    )
    torch.testing.assert_close(
        (actions.log_probability(outputs, draw), actions.entropy(outputs)),
        (log_p, normal.entropy().sum(1) + two.entropy() + three.entropy()),
    )
    torch.testing.assert_close(draw.choices_BK[:, 1].bincount() / 20_000, three.probs[0], atol=0.01, rtol=0)
    torch.testing.assert_close(draw.numbers_BD.std(0), normal.scale[0], atol=0, rtol=0.02)


@pytest.mark.parametrize(("low", "high"), [(5, np.inf), (-np.inf, -5), (0, 1e6), (-3e38, 3e38)])
def test_most_first_actions_lie_inside_any_bounds(low, high):
    actions = ActionDistribution(gym.Box(low, high, (1,)))
    [drawn] = actions.in_space(actions.draw(torch.zeros(1000, 1), torch.Generator().manual_seed(0)))
    assert ((drawn > low) & (drawn < high)).float().mean() > 0.6 and drawn.std() > 0.5


@pytest.mark.parametrize(
    "space", [gym.Box(-3e38, 3e38, (4, 10, 6)), gym.Box(-np.inf, np.inf, (4, 10, 6)), gym.Box(0, 1, (3,), bool)]
)
def test_odd_boxes_reach_the_network_at_a_usable_size(space):
    torch.manual_seed(0)
    policy = ActorCritic(
        PolicySpaces(observations=spaces.to_json(space), actions=spaces.to_json(gym.Discrete(2))), NetworkSpec()
    )
    [batch] = policy.example()
    batch[1] = 1e6
    policy.features.observe([batch])
    features = policy.features([batch])
    assert 0.01 < (features[0] - features[1]).abs().max() < 100


def test_running_statistics_are_those_of_all_batches_together():
    moments, data = (
        RunningMeanStd((3,)),
        torch.randn(100, 3, generator=torch.Generator().manual_seed(0)).double() * 5 + 1e6,
    )
    for batch in data.split([1, 60, 39]):
        moments.add(batch)
    torch.testing.assert_close((moments.mean, moments.variance), (data.mean(0), data.var(0, correction=0)))


@pytest.mark.parametrize(
    "shape",
    [
        (5, 5, 1),
        (4, 96, 96, 3),
        (2, 3, 20, 20),
        (84, 84),
        (4, 84, 84),
        (210, 160, 3),
        (129, 1000, 3),
        (3, 7, 2001),
        (7, 7, 20),
    ],
)
def test_an_image_of_any_size_gets_a_network_that_sees_its_last_pixel(shape):
    role = PolicySpaces(
        observations=spaces.to_json(gym.Box(0, 255, shape, np.uint8)), actions=spaces.to_json(gym.Discrete(2))
    )
    torch.manual_seed(0)
    [images] = (policy := ActorCritic(role, NetworkSpec())).example()
    images.view(2, -1)[1, -1] = 255
    assert len(set(policy([images])[1].tolist())) == 2
    assert any(isinstance(module, torch.nn.Conv2d) for module in policy.modules())


def test_the_update_is_the_same_in_chunks_and_small_passes(monkeypatch):
    (whole := GymLoop(CARTPOLE, algorithm={"epochs": 2})).train()
    monkeypatch.setattr(fragments, "CHUNK_BYTES", 100)
    monkeypatch.setattr(observations, "SMALL_BATCH_BYTES", 0)
    monkeypatch.setattr(observations, "PASS_BYTES", 16 * 50)
    (pieces := GymLoop(CARTPOLE, algorithm={"epochs": 2})).train()
    torch.testing.assert_close(
        pieces.learner.policies["agent"].state_dict(), whole.learner.policies["agent"].state_dict()
    )


def test_a_restored_learner_takes_the_same_step_and_a_lost_runners_rows_count_for_nothing():
    network = {"class": "tests.support.gym_envs:Wide", "config": {"width": 16}}
    first, second = (GymLoop(CARTPOLE, network=network) for _ in range(2))
    first.train(2)
    second.learner.restore(*first.learner.checkpoint())
    first.collect()
    second.learner._chunks = {key: list(value) for key, value in first.learner._chunks.items()} | {
        ("lost", "agent"): [[np.full((9, 4), 1e6)]]
    }
    for loop in (first, second):
        loop.learner.learn({"3": first.fragments}, 3)
    assert second.learner.checkpoint() == first.learner.checkpoint()


def test_an_evaluation_depends_only_on_the_weights_and_can_be_filmed():
    loop = GymLoop(CARTPOLE, evaluation={"episodes": 3, "video": True})
    assert loop.evaluate() == loop.evaluate()
    assert Image.open(io.BytesIO(loop.videos["pole"])).n_frames > 5


OLD = "import gymnasium\nclass Env:\n    observation_space = action_space = gymnasium.spaces.Discrete(2)\n"
NEW = OLD + "    def reset(self, *, seed, options):\n        return 0, {}\n"


@pytest.mark.parametrize(
    ("code", "phrase"),
    [
        ("import gym", "Import gymnasium in place of gym"),
        (OLD + "    def reset(self): ...\n    def step(self, action): ...", "reset(self, *, seed=None, options=None)"),
        (NEW + "    def step(self, action):\n        return 0, 0, False, {}", "terminated, truncated, info) from step"),
        (
            NEW + "    def step(self, action):\n        return [0, 1], 0, False, False, {}",
            "shape (2,), but its space says ()",
        ),
        (NEW + "    def step(self, action):\n        return 2, 0, False, False, {}", "not in Discrete(2)"),
        (NEW + "    def step(self, action):\n        return {}['key']", "KeyError: 'key' at mine.py:7"),
        (NEW + "    step = print\n    action_space = gymnasium.spaces.Text(3)", "Use Box, Discrete"),
        (NEW + "    step = print\n    possible_agents = []", "under pettingzoo"),
    ],
)
def test_the_preflight_says_what_to_change_in_an_environment(check, code, phrase):
    check.write("code/mine.py", code)
    with pytest.raises(Refusal) as refusal:
        check.gym({"name": "mine", "gymnasium": {"class": "mine:Env"}})
    assert phrase in refusal.value.message


@pytest.mark.parametrize(
    ("environments", "changes", "phrase"),
    [
        ([{"name": "a", "gymnasium": {"id": "CartPol-v1"}}], {}, "Did you mean: `CartPole`"),
        ([CARTPOLE, {"name": "b", "gymnasium": {"id": "Acrobot-v1"}}], {}, "other spaces"),
        ([CARTPOLE], {"evaluation": {"metric": "pass@1"}}, "give one of reward"),
        ([CARTPOLE], {"network": {"class": "torch.nn:Flatten"}}, "spec.network: torch.nn:Flatten raised TypeError"),
        (
            [CARTPOLE],
            {"algorithm": {"transitionsPerStep": 2**24}, "trainer": {"resources": {"limits": {"memory": "2Gi"}}}},
            "needs 5.2 GiB for a step of 16,777,216 transitions, and spec.trainer.resources.limits.memory is 2.0 GiB. Set spec.algorithm.transitionsPerStep to 2097152",
        ),
    ],
)
def test_the_preflight_refuses_a_job_that_cannot_work(check, environments, changes, phrase):
    with pytest.raises(Refusal) as refusal:
        check.gym(*environments, **changes)
    assert phrase in refusal.value.message


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_a_step_is_that_of_plain_autograd_and_torchs_own_adam(task):
    algorithm = {"epochs": 6, "minibatches": 1, "learningRate": 0.02, "loss": {"entropy": 0.1}}
    algorithm |= {"normalizeRewards": False, "advantage": {"whiten": False}}
    loop = GymLoop(
        {"name": "a", "gymnasium": {"id": task}}, algorithm=algorithm, network={"normalizeObservations": False}
    )
    fragment, [(name, policy)] = loop.collect(), loop.learner.policies.items()
    seen = torch.from_numpy(np.concatenate([chunk[0] for chunk in loop.learner._chunks["1", name]]))
    draw = SampledAction(torch.from_numpy(fragment.choices_NK), torch.from_numpy(fragment.numbers_ND))
    advantages = torch.from_numpy(fragments.advantages(fragment, 1, 0.99, 0.95)).float()
    targets = advantages + torch.from_numpy(fragment.values_N)
    plain = copy.deepcopy(policy)
    optimizer = torch.optim.Adam(plain.parameters(), 0.02, eps=1e-5)
    for _ in range(6):
        outputs, values = plain([seen])
        ratio = (plain.actions.log_probability(outputs, draw) - torch.from_numpy(fragment.log_mu_N)).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        (0.5 * (values - targets) ** 2 - gain - 0.1 * plain.actions.entropy(outputs)).mean().backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()

    assert loop.learner.learn({"1": loop.fragments}, 1)["clipShare"] > 0.05
    torch.testing.assert_close(policy.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)


def test_the_driver_of_such_a_job_starts_without_torch():
    modules = "rljob.driver.attempt, rljob.driver.preflight, rljob.jobs.loop, rljob.jobs.gym.job"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


BRANCHING = """
import torch

class Branching(torch.nn.Linear):
    def __init__(self, observation_space, password):
        super().__init__(observation_space.shape[0], 4)

    def forward(self, observations):
        return super().forward(observations if observations.sum() > 0 else -observations)
"""


@pytest.mark.long
def test_the_preflight_notices_an_untraceable_network_and_its_export_holds_no_secret(check, monkeypatch):
    check.write("code/branching.py", BRANCHING.encode())
    network = {"class": "branching:Branching", "config": {"password": "k3Yq8ZpT1vXw"}}
    plan = check.gym(CARTPOLE, network=network)
    assert any("cannot trace branching:Branching" in notice for notice in check.notices)
    monkeypatch.syspath_prepend(check.folder / "code")
    files = export.files(Policies.of(plan.policy_mapping, plan.spec.network), plan.policy_mapping, plan.spec.network)
    assert files.keys() == {"model.safetensors", "config.json"} and b"k3Yq8ZpT1vXw" not in files["config.json"]
