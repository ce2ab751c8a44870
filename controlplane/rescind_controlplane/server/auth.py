"""Authentication: finds the principal that a token stands for."""

import hmac
import time

from rescind_fence.actions import tokens as actions
from rescind_fence.errors import Forbidden
from rescind_fence.model.tokens import DEFAULT_TENANT, TOKEN_ID_LENGTH, Principal, Provisional, digest
from rescind_fence.requests import Role
from rescind_fence.store.store import Store

# Also how long a revoked token may go on working.
_CACHE_SECONDS = 1.0


class Authenticator:
    def __init__(self, store: Store, *root_tokens: str | None) -> None:
        self._store = store
        self._roots = [digest(token) for token in root_tokens if token]
        self._cache: dict[str, Principal] = {}
        self._cached_since = 0.0

    def recent(self, token: str) -> Principal | None:
        """The token's principal, if that is known without asking Redis."""
        found = self._cache.get(token) if time.monotonic() - self._cached_since <= _CACHE_SECONDS else None
        return found if found and not found.ended(self._store.now()) else None

    async def __call__(self, token: str) -> Principal:
        if time.monotonic() - self._cached_since > _CACHE_SECONDS:
            self._cache, self._cached_since = {}, time.monotonic()
        # Taken before the read, so that a slow answer cannot put stale data into a newer cache.
        cache = self._cache
        if (principal := cache.get(token)) is None:
            principal = await self._find(digest(token))
            if not isinstance(principal, Provisional):
                cache[token] = principal
        if principal.ended(self._store.now()):
            raise Forbidden("the token has been rotated, and its grace period is over; use the new one")
        return principal

    async def _find(self, hashed: str) -> Principal:
        if any(hmac.compare_digest(hashed, root) for root in self._roots):
            return Principal(hashed[:TOKEN_ID_LENGTH], DEFAULT_TENANT, "admin", Role.ADMIN, root=True)
        if (principal := await actions.find(self._store, hashed)) is None:
            raise Forbidden("the token is not known here, or has been revoked")
        return principal
