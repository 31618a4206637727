"""Times Stable-Baselines3's PPO on CartPole, on one thread and with in-process environments, as suits a small task."""

import json
import statistics
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


def main(settings):
    torch.set_num_threads(1)
    model = PPO(
        "MlpPolicy",
        VecNormalize(make_vec_env("CartPole-v1", settings["instances"], settings["seed"])),
        learning_rate=1e-3,
        n_steps=settings["transitions"] // settings["instances"],
        batch_size=settings["minibatch"],
        n_epochs=settings["epochs"],
        policy_kwargs={"net_arch": settings["hidden"], "optimizer_kwargs": {"eps": 1e-5, "fused": True}},
        stats_window_size=10,
        seed=settings["seed"],
        device="cpu",
    )
    model.learn(settings["transitions"])
    count = (settings["steps"] - 1) * settings["transitions"]
    started = time.monotonic()
    model.learn(count, reset_num_timesteps=False)
    rate = count / (time.monotonic() - started)
    return {"rate": rate, "reward": statistics.fmean(episode["r"] for episode in model.ep_info_buffer)}


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
