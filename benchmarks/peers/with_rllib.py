"""Times RLlib's PPO on CartPole, on one thread with its learner and runner in one process, as suits a small task."""

import json
import sys
import tempfile
import time
from pathlib import Path

from rljob.actors import ray_node
from tests.support import jobs


def main(settings, scratch):
    ray_node.restrict_local_access()
    ray_node.start_local(jobs.spec(**jobs.CARTPOLE), scratch)
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig

    torch.set_num_threads(1)
    config = PPOConfig().environment("CartPole-v1").debugging(seed=settings["seed"])
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=settings["instances"])
    config.reporting(metrics_num_episodes_for_smoothing=10)
    config.rl_module(model_config={"fcnet_hiddens": settings["hidden"], "vf_share_layers": False})
    config.training(
        lr=1e-3,
        train_batch_size_per_learner=settings["transitions"],
        minibatch_size=settings["minibatch"],
        num_epochs=settings["epochs"],
        lambda_=0.95,
        clip_param=0.2,
        use_kl_loss=False,
        grad_clip=0.5,
        vf_loss_coeff=0.01,
    )
    algorithm = config.build_algo()
    algorithm.train()
    started = time.monotonic()
    *_, last = (algorithm.train() for _ in range(settings["steps"] - 1))
    rate = (settings["steps"] - 1) * settings["transitions"] / (time.monotonic() - started)
    return {"rate": rate, "reward": float(last["env_runners"]["episode_return_mean"])}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(main(json.load(sys.stdin), Path(folder))))
