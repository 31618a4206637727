"""Stable-Baselines3's PPO, on one thread and with its environments in the same process, as suits so small a task."""

import json
import statistics
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


def main(given):
    torch.set_num_threads(1)
    model = PPO(
        "MlpPolicy",
        VecNormalize(make_vec_env("CartPole-v1", given["instances"], given["seed"])),
        learning_rate=1e-3,
        n_steps=given["transitions"] // given["instances"],
        batch_size=given["minibatch"],
        n_epochs=given["epochs"],
        policy_kwargs={"net_arch": given["hidden"], "optimizer_kwargs": {"eps": 1e-5, "fused": True}},
        stats_window_size=10,
        seed=given["seed"],
        device="cpu",
    )
    model.learn(given["transitions"])
    started = time.monotonic()
    model.learn(count := (given["steps"] - 1) * given["transitions"], reset_num_timesteps=False)
    rate = count / (time.monotonic() - started)
    return {"rate": rate, "reward": statistics.fmean(each["r"] for each in model.ep_info_buffer)}


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
