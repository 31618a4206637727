"""PPO for Gymnasium and PettingZoo environments: spaces, networks, the runner, the evaluator and the learner.

Nothing here depends on Ray. A *runner* is a rollout worker, and the *learner* is the single process that trains.

In this package, a *turn* or *transition* is one call of an environment's `step`, in which several agents may act.
A *row* is one action of one agent. A *leaf* is a part of a space whose values are arrays: see `spaces`.
"""
