"""What the trials ask of a system."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from benchmarks.peers.stage import Stage
from benchmarks.peers.work import Job


class Unobtainable(Exception):
    """A program that the system needs is neither on this machine nor to be fetched."""


class Driver(ABC):
    # How each variant is set up, as the report prints it.
    settings: ClassVar[dict[str, str]]
    # A peer's cancels are sampled for a limited time. The others' 99th percentiles are judged, and need more.
    peer = True
    # The seconds between a worker's looks for a cancel. Cancels are spread evenly over them.
    polls_every: float = 0

    def __init__(self, stage: Stage, variant: str) -> None:
        self.stage, self.variant = stage, variant

    @abstractmethod
    async def open(self) -> str:
        """Starts its servers and `stage.worker`, to end with the stage. Returns their versions."""

    async def start(self, jobs: Sequence[Job]) -> None:
        self.stage.hand_over(jobs)

    @abstractmethod
    async def cancel(self, job: Job) -> None: ...

    @abstractmethod
    async def cancel_crowd(self, jobs: Sequence[Job]) -> None:
        """By the quickest means that the system has."""

    @abstractmethod
    async def last_word(self, job: Job) -> str | None:
        """What it tells the owner of a cancelled job, or None while it says that the job may be going on."""

    @abstractmethod
    async def recorded(self, job: Job) -> set[int]:
        """The numbers of the job's effects that the system's own record shows as done."""
