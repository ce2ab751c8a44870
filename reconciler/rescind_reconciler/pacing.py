"""How hard, how often and for how long the reconciler tries."""

from msgspec import Struct, field

_LONGEST_SLOW_WAIT = 600_000


class Limit(Struct, frozen=True):
    """The most that one tenant's target is asked, by all replicas together."""

    at_once: int = 8
    a_second: int = 100


class Pacing(Struct, frozen=True):
    """Durations are in milliseconds."""

    # Operations being looked into at once, by one replica.
    concurrency: int = 32
    limit: Limit = Limit()
    # By the target's name, in place of `limit`.
    limits: dict[str, Limit] = field(default_factory=dict)
    # How much longer a job must have waited to go ahead of one a rank above it.
    ageing: int = 10_000
    # How long a worker has to report after a revocation, before its operation is sealed or probed.
    grace: int = 1_000
    # The same after a pause, which means to let the step under way finish.
    pause_grace: int = 10_000
    # How long a probe, seal or abort may take.
    answer_within: int = 10_000
    # How long to get no answer before handing the case to a person. Looking goes on afterwards.
    patience: int = 600_000
    # How long to keep looking for an operation that a probe did not find.
    watch: int = 600_000
    shortest_wait: int = 200
    longest_wait: int = 60_000
    # How often the queues and the outbox are read when nothing in this process has woken them.
    poll: int = 100

    def limit_of(self, target: str) -> Limit:
        return self.limits.get(target, self.limit)

    def backoff(self, age: int) -> int:
        """Wait a quarter of the time spent so far: exponential, with no counter to store."""
        return max(self.shortest_wait, min(age // 4, self.longest_wait))

    def slow_backoff(self, age: int) -> int:
        """Wait as long again: thousands of jobs that looked often would slow real work."""
        return max(self.shortest_wait, min(age, _LONGEST_SLOW_WAIT))
