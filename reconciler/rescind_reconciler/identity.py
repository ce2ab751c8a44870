"""The name under which the reconciler writes history."""

import secrets

from rescind_fence.store.origin import Origin
from rescind_fence.tokens.model import Principal, Role


def reconciler(tenant: str, trace_id: str | None = None) -> Origin:
    """No request id and no deadline: each of its writes is guarded by the record that it read."""
    return Origin(Principal("", tenant, "rescind", Role.SYSTEM), "", 0, trace_id or secrets.token_hex(16))
