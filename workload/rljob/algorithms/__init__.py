"""Advantages and losses: pure functions on tensors. A name's suffix gives its axes: G group, N token, V vocabulary."""
