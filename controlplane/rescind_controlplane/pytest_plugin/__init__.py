"""Fixtures for users' own tests.

pytest loads this for every project on the machine, so each fixture imports what it needs when it is used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from rescind_controlplane.devtools.local.stack import Addresses
    from rescind_controlplane.pytest_plugin.faults import Events
    from rescind_controlplane.pytest_plugin.process import WorkerProcess
    from rescind_controlplane.pytest_plugin.tenant import Tenant

__all__ = ["rescind_events", "rescind_stack", "rescind_tenant", "rescind_worker"]


@pytest.fixture(scope="session")
def rescind_stack() -> Iterator[Addresses]:
    """A local Redis, NATS and control plane, on free ports. Their data is deleted when the session ends."""
    from rescind_controlplane.devtools.local.launch import temporary_stack

    with temporary_stack() as addresses:
        yield addresses


@pytest.fixture
def rescind_tenant(
    rescind_stack: Addresses, monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Tenant]:
    """A new tenant for this test alone. A plain `rescind.connect()` connects to it as its admin."""
    from rescind_controlplane.pytest_plugin.tenant import Tenant

    with ExitStack() as owned:
        tenant = Tenant(rescind_stack, owned)
        admin = tenant.profile("admin")
        monkeypatch.setenv("RESCIND_URL", admin.url)
        monkeypatch.setenv("RESCIND_TOKEN", admin.token)
        # Code that clears those two must find no stack, rather than the developer's.
        monkeypatch.setenv("RESCIND_DATA", str(tmp_path_factory.mktemp("rescind-no-stack")))
        yield tenant


@pytest.fixture
def rescind_events(rescind_tenant: Tenant) -> Events:
    """Drops, delays, duplicates and reorders the events on their way to this test's clients and workers."""
    return rescind_tenant._events


@pytest.fixture
def rescind_worker(
    rescind_tenant: Tenant, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., WorkerProcess]]:
    """A function that starts a worker in its own process, and returns its `WorkerProcess`.

    Call it with the "module:name" of a `rescind.Worker`, and optionally the `grants` and `worker_class` of
    its token. The process is killed when the test ends.
    """
    from rescind import Grant
    from rescind_controlplane.pytest_plugin.process import WorkerProcess

    with ExitStack() as owned:

        def start(
            target: str, *, grants: list[Grant] | None = None, worker_class: str | None = None
        ) -> WorkerProcess:
            profile = rescind_tenant.profile("worker", grants=grants, worker_class=worker_class)
            return WorkerProcess(target, profile, tmp_path_factory.mktemp("rescind-worker"), owned)

        yield start
