"""The rewards that call a model which the job hosts: `classifier`, `judge` with `model`, and a function with it."""
