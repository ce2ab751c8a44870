"""Every endpoint of the API."""

from msgspec import Struct

from rescind_controlplane.server.routes import ROUTES
from rescind_controlplane.transports.http.api import (
    agents,
    checks,
    conversations,
    declared,
    groups,
    history,
    inbox,
    intents,
    receipts,
    steering,
    tools,
    webhooks,
)
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.endpoints import Section
from rescind_fence.model.tokens import Hello, Principal

section = Section("identity")


class Identity(Struct, frozen=True):
    principal: Principal
    # The operation ids that its role may call.
    may: list[str]


@section("GET /me", Hello)
async def me(ctx: HttpContext) -> Identity:
    """Who the token stands for, and what it may do."""
    role = ctx.principal.role
    return Identity(ctx.principal, [e.name for e in ENDPOINTS if role in e.request.roles])


_PARTS = intents, steering, receipts, history, inbox, groups, agents, conversations, tools, checks, webhooks
_SECTIONS = section, *(part.section for part in _PARTS)
ENDPOINTS = [
    *(declared.endpoint(r.request, r.request.http) for r in ROUTES.values() if r.request.http),
    *(endpoint for each in _SECTIONS for endpoint in each.endpoints),
]
ENDPOINTS.sort(key=lambda endpoint: [each.name for each in _SECTIONS].index(endpoint.section))
