"""The built-in rewards. Each is an ordinary reward function, which a custom reward may call."""

from rljob.rewards.choices import choice
from rljob.rewards.judging import judge
from rljob.rewards.matching import exact, regex
from rljob.rewards.mathematics import math

__all__ = ["choice", "exact", "judge", "math", "regex"]
