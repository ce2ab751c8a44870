"""How long to pause between looks at something that usually changes soon, and may not for a long time."""

from collections.abc import Iterator


def backoff(pause: float = 0.02, longest: float = 0.5) -> Iterator[float]:
    while True:
        yield pause
        pause = min(pause * 1.5, longest)
