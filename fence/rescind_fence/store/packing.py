"""Turns a transaction into a command for the script, there and then or from a template."""

from rescind_fence.store.script import Command, When, named_keys
from rescind_fence.transactions import Txn, pointers, tombstones
from rescind_fence.transactions.steps import Guard
from rescind_fence.transactions.templates import Template, Values


def command(txn: Txn, deadline: int, when: When = "verified") -> Command:
    added = pointers.of(txn.writes, txn.origins)
    return Command.of(deadline, (), _guards(txn), txn.writes, txn.logged, when, added)


class PreparedTxn:
    """A transaction that was decided on sample values, and is sent with real ones in their place."""

    def __init__(self, txn: Txn, samples: Values) -> None:
        self._guards, self._writes, self._logged = _guards(txn), txn.writes, txn.logged
        self._pointers = pointers.of(txn.writes)
        steps = [*self._guards, *self._writes]
        self._template = Template(steps, samples)
        self._keys = list(named_keys(steps, self._pointers) - {step.key for step in self._template.keyed})
        self.news = Txn()
        self.news.measure(*txn.readings)

    def command(self, values: Values, deadline: int) -> Command:
        self._template.fill(values)
        keys = self._keys + [step.key for step in self._template.keyed]
        packed = Command.of(
            deadline, (), self._guards, self._writes, self._logged, "verified", self._pointers, keys
        )
        self._template.clear()
        return packed


def _guards(txn: Txn) -> list[Guard]:
    return txn.guards + tombstones.absent(txn.writes) if txn.logged and not txn.redacted else txn.guards
