"""Advantages and losses: pure functions on tensors.

A name's suffix gives its axes: G episode of a group, K turn, N sampled token, V vocabulary.
"""
