"""PPO for Gymnasium and PettingZoo environments: spaces, networks, the runner, the evaluator and the learner.

Nothing here depends on Ray. In this package a row is one transition: one action of one agent.
"""
