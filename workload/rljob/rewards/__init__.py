"""The built-in rewards. Each is an ordinary reward function, and yours may call them."""

from rljob.rewards.answers import choice, exact, math, regex
from rljob.rewards.judging import judge

__all__ = ["choice", "exact", "judge", "math", "regex"]
