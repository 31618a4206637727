"""The built-in rewards. All except `code`, which needs a sandbox, are plain functions that a custom reward may call.

In this package, a *row* is a dataset row, and its *reference* is the correct answer that it holds.
"""

from rljob.rewards.choices import choice
from rljob.rewards.judging import judge
from rljob.rewards.matching import exact, regex
from rljob.rewards.mathematics import math

__all__ = ["choice", "exact", "judge", "math", "regex"]
