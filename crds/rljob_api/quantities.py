"""Kubernetes resource quantities. These are kept out of `spec`, whose models take a tenth of a second to import."""

GPU = "nvidia.com/gpu"
_SUFFIXES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "k": 1e3} | {
    suffix: base ** (power + 1)
    for power, letter in enumerate("KMGTPE")
    for suffix, base in ((letter, 1000), (f"{letter}i", 1024))
}


def parse_quantity(quantity: int | str) -> float:
    """Converts a Kubernetes quantity, such as "500m" or "8Gi", to a number."""
    text = str(quantity)
    number = text.rstrip("numkKMGTPEi")
    return float(number) * _SUFFIXES.get(text[len(number) :], 1)
