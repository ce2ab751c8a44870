"""What a run's body has done so far, shared by every `Run` that `within` makes of it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class RunProgress:
    # Committed predecessors that it has acknowledged, most recent last.
    acknowledged: dict[str, None] = field(default_factory=dict)
    # How often it has spawned each call, and how far it has read each mailbox.
    spawned: Counter[str] = field(default_factory=Counter)
    read: dict[str, int] = field(default_factory=dict)
    # By scope and name: its steps, each with a digest of its result once it has one; and its plan's.
    steps: dict[tuple[str, str], str | None] = field(default_factory=dict)
    planned: set[tuple[str, str]] = field(default_factory=set)
    # The texts of the secrets that its effects were given, to keep out of its errors.
    secrets: set[str] = field(default_factory=set)
    # The frames of the steps under way; and whether a blocking run has been made of it.
    open_steps: list[Any] = field(default_factory=list)
    threaded: bool = False
    # By scope and name: the abilities outside the gate that the ledger has been told of.
    unfenced: set[tuple[str, str]] = field(default_factory=set)
