def only_a_number(completion: str) -> float:
    """Returns 1 if the reply consists only of digits, and 0 otherwise.

    A reward function can also take the arguments `row`, `messages` and `stop_reason`.
    """
    return float(completion.strip().isdigit())
