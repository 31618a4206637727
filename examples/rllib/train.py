"""RLlib's PPO, with three lines for RLJob."""

from ray.rllib.algorithms.ppo import PPOConfig

from rljob import client  # RLJob

config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=1)
config.training(lr=3e-4, train_batch_size_per_learner=2000, num_epochs=6, vf_loss_coeff=0.01)
algo = config.build_algo()
client.restore(algo.restore_from_path)  # RLJob

for _ in range(100):
    result = algo.train()
    client.report(result["env_runners"]["episode_return_mean"], save=algo.save_to_path)  # RLJob
