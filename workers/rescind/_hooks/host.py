"""What Rescind has to know of a program that hosts a coding agent."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rescind._hooks.session import Session

# From one of the host's events to the reply that it is given. If this raises, the hook fails.
Answer = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]


@dataclass(frozen=True)
class Start:
    """The command line to run, and variables to add to its environment."""

    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Host:
    # On the command line.
    name: str
    # The file name of its program.
    program: str
    protocol: Callable[[Session], Answer]
    # Each takes a project's folder, and gives the file that it changed, or None if there was nothing to do.
    install: Callable[[Path], Path | None]
    uninstall: Callable[[Path], Path | None]
    # Takes the user's command and the session's folder. It raises `Invalid` if the hooks would not be run.
    start: Callable[[Sequence[str], Path], Start]
