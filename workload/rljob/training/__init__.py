"""The distributed trainer of language models.

`rank.TrainerRank` is one trainer process. Its `learner.Learner` runs the RL algorithm, and has a `trainer.Trainer` for
each network, which runs passes and optimizer steps. A back end from `backends` shards the networks across the ranks.
"""
