"""Admission slots: one for each running task of a tenant that has a limit, kept beside the task."""

from rescind_fence.model.tasks import AdmissionLimits
from rescind_fence.transactions import IntentKeys, PartitionKeys, Query, codec, index, one
from rescind_fence.transactions import keys as key_names
from rescind_fence.transactions.steps import Add, Clear, Count, CountUnexpired, Get, Prune, Put, Remove, Write

_CLASSES = {False: "running", True: "speculative"}
# In a partition's listing of a tenant. Each entry ends with the intent's id.
ALL = index.starting("slot\0")


def admission_limits(tenant: str) -> Query[AdmissionLimits]:
    return one(
        Get(key_names.ADMISSION_LIMITS, tenant),
        lambda found: codec.parser(AdmissionLimits)(found) if found else AdmissionLimits(),
    )


def save_limits(tenant: str, wanted: AdmissionLimits) -> Write:
    return Put(key_names.ADMISSION_LIMITS, tenant, codec.dump(wanted))


def in_use(partition: PartitionKeys, tenant: str, speculative: bool) -> Query[int]:
    kind = _CLASSES[speculative]
    held = Count(partition.intents(tenant), index.starting(index.join("slot", kind, "")))
    return Query([held, CountUnexpired(partition.reserved(tenant, kind))], sum)


def reserve(keys: IntentKeys, speculative: bool, tasks: list[str], until: int) -> list[Write]:
    reserved = keys.partition.reserved(keys.tenant, _CLASSES[speculative])
    return [Prune(reserved), *(Add(reserved, index.join(keys.id, task), until) for task in tasks)]


def unreserve(keys: IntentKeys, speculative: bool, task: str) -> Write:
    return Remove(keys.partition.reserved(keys.tenant, _CLASSES[speculative]), index.join(keys.id, task))


def hold(keys: IntentKeys, speculative: bool, scope: str, task: str, *, held: bool) -> Write:
    entry = index.join(_prefix(keys, speculative, scope), task, keys.id)
    return (Add if held else Remove)(keys.partition.intents(keys.tenant), entry)


def free_beneath(keys: IntentKeys, scope: str) -> list[Write]:
    """Part of the fence itself, so that no slot waits for a frozen worker. The limit bounds its cost."""
    listing = keys.partition.intents(keys.tenant)
    return [Clear(listing, index.starting(_prefix(keys, speculative, scope))) for speculative in _CLASSES]


def _prefix(keys: IntentKeys, speculative: bool, scope: str) -> str:
    return index.join("slot", _CLASSES[speculative], keys.id, f"{scope}/" if scope else "")
