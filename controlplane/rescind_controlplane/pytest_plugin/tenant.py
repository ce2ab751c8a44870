"""One test's tenant: tokens and clients for its roles, all behind a proxy on a thread of its own."""

import secrets
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import Any
from urllib.parse import urlsplit

from anyio.from_thread import start_blocking_portal

import rescind
from rescind._shared.discovery import Profile
from rescind._values import choice
from rescind_controlplane.devtools.local.proxy import Proxy
from rescind_controlplane.devtools.local.stack import Addresses
from rescind_controlplane.pytest_plugin.faults import Events
from rescind_controlplane.pytest_plugin.waiting import TIMEOUT


class Tenant:
    """A tenant that exists for one test, with a client for any role. `rescind_tenant` gives one."""

    def __init__(self, stack: Addresses, owned: ExitStack) -> None:
        self.name = f"test-{secrets.token_hex(6)}"
        self._stack, self._owned = stack, owned
        root = stack.profiles["admin"]
        self._root = owned.enter_context(rescind.blocking.connect(root.url, root.token, timeout=TIMEOUT))
        portal = owned.enter_context(start_blocking_portal())
        upstream = urlsplit(stack.nats).port
        assert upstream is not None
        self._proxy = owned.enter_context(portal.wrap_async_context_manager(Proxy(upstream)))
        self._events = Events(portal, self._proxy)

    def profile(
        self,
        role: rescind.Role | str,
        *,
        actor: str | None = None,
        grants: Sequence[rescind.Grant] | None = None,
        worker_class: str | None = None,
        turns: bool = False,
    ) -> Profile:
        """Make a token, and return it with its `url`. By default a worker or gateway may use every effect."""
        role = choice(rescind.Role, "role", role)
        if grants is None:
            grants = [rescind.Grant()] if role in (rescind.Role.WORKER, rescind.Role.GATEWAY) else []
        token, _ = self._root.create_token(
            str(role) if actor is None else actor,
            role,
            grants=grants,
            worker_class=worker_class,
            turns=turns,
            tenant=self.name,
        )
        # The token is what fixes the role. The worker's own NATS user could not hear this tenant's events.
        direct = self._stack.profiles["owner"].url
        return Profile(f"{direct.rpartition(':')[0]}:{self._proxy.port}", token)

    def client(self, role: rescind.Role | str, **options: Any) -> rescind.blocking.Client:
        """A blocking client, closed when the test ends. The options are `profile`'s and `connect`'s."""
        return self._owned.enter_context(rescind.blocking.connect(**self._arguments(role, options)))

    def connect(
        self, role: rescind.Role | str, **options: Any
    ) -> AbstractAsyncContextManager[rescind.Client]:
        """`rescind.connect` in this role. The options are `profile`'s and `connect`'s."""
        return rescind.connect(**self._arguments(role, options))

    def _arguments(self, role: rescind.Role | str, options: dict[str, Any]) -> dict[str, Any]:
        who = {
            name: options.pop(name)
            for name in ("actor", "grants", "worker_class", "turns")
            if name in options
        }
        profile = self.profile(role, **who)
        return {"timeout": TIMEOUT, **options, "url": profile.url, "token": profile.token}
