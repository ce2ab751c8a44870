"""Command-line options that are checked before a long run, and not after it."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def output(text: str) -> Path:
    if (path := Path(text)).is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    return path


def size(default: float, meaning: str) -> Any:
    """A dataclass's field that `parse` offers as an option."""
    return dataclasses.field(default=default, metadata={"help": f"{meaning} (default: {default:,})"})


def parse(parser: argparse.ArgumentParser, sizes: type[T]) -> tuple[argparse.Namespace, T]:
    fields = dataclasses.fields(sizes)
    for field in fields:
        name = f"--{field.name.replace('_', '-')}"
        parser.add_argument(
            name, type=positive(field.type), default=field.default, metavar="N", **field.metadata
        )
    given = parser.parse_args()
    return given, sizes(**{field.name: getattr(given, field.name) for field in fields})
