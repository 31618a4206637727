"""The retry policy for failed attempts, which the operator and local runs share."""

FIRST_DELAY_SECONDS = 5
MAX_DELAY_SECONDS = 300


def count_failures(before: int, from_step: int, saved_step: int, free: bool) -> int:
    """Returns the number of failures that count against `backoffLimit` after another attempt has ended.

    `before` is the count so far. The attempt started at `from_step`, and the newest checkpoint is at `saved_step`.
    `free` says that this ending does not count, as for an eviction.

    An attempt that saved progress resets the count, because a node that disappears looks like any other crash, and a
    long run sees many of those.
    """
    failures = 0 if saved_step > from_step else before
    return failures if free else failures + 1


def backoff_seconds(failures: int) -> int:
    """Returns the number of seconds to wait before the next attempt, which doubles with each failure."""
    return min(FIRST_DELAY_SECONDS << failures, MAX_DELAY_SECONDS)
