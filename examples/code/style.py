def boxed(completion, stop_reason):
    """A reply that ends by itself, with exactly one boxed answer."""
    return float(stop_reason == "stop" and completion.count("\\boxed{") == 1)
