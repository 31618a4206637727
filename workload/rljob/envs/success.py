"""The default rule for whether a score is a success."""

# Six rewards of 1/6 add up to less than 1 in floating point. This covers such rounding in float32 too.
ROUNDING_TOLERANCE = 1e-6


def is_full_score(score: float) -> bool:
    """Whether a score is at least 1, apart from rounding."""
    return score >= 1 - ROUNDING_TOLERANCE
