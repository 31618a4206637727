"""PPO for Gymnasium and PettingZoo: spaces, networks, runners and the learner. None of it knows Ray."""
