"""The mathematics of RL, as pure functions on tensors: advantages, losses, sampling distributions and schedules.

The suffix of a tensor's name lists its axes. Each module explains the letters that it uses.
"""
