"""Which action serves which request."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from rescind_fence.requests import Request

Action = TypeVar("Action", bound=Callable[..., Awaitable[Any]])


class Route(NamedTuple):
    request: type[Request[Any]]
    # It takes the store, the request's context and the request.
    action: Callable[..., Awaitable[Any]]
    # The action also takes a way to reach connected processes.
    asks: bool


ROUTES: dict[str, Route] = {}


def serves(*requests: type[Request[Any]], asks: bool = False) -> Callable[[Action], Action]:
    def register(action: Action) -> Action:
        for request in requests:
            if request.method in ROUTES:
                raise TypeError(f"two actions serve the method {request.method!r}")
            if not hasattr(request, "roles"):
                raise TypeError(f"{request.__name__} must name the `roles` that may make it")
            ROUTES[request.method] = Route(request, action, asks)
        return action

    return register
