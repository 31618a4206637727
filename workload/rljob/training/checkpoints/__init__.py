"""Saves and restores the trainer's master weights and moments, with every rank moving only its own pieces.

`rank_state` runs in the ranks. The other modules run in the driver, which plans the files and verifies the checksums.
"""
