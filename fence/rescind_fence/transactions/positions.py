"""A position counts a partition's transactions. Its high part, the generation, rises with each primary."""

SPAN = 2**32
# Epochs and sequences after a loss start from the generation times this, past anything that was issued.
STRIDE = 10**9


def generation(position: int) -> int:
    return position // SPAN


def start(generation: int) -> int:
    return generation * SPAN
