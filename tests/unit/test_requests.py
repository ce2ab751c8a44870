"""All that is known of a request follows from its one declaration."""

import importlib
import pkgutil

import msgspec
import pytest

from rescind_controlplane.server.routes import ROUTES
from rescind_controlplane.transports.http.api import declared
from rescind_fence import model
from rescind_fence.actions.registry import serves
from rescind_fence.requests import OWNERS, Http, Request


class Label(Request[str], frozen=True):
    """Give an intent a label."""

    method = "test.label"
    roles = OWNERS

    intent: str
    text: str
    tags: list[str] = msgspec.field(default_factory=list)
    internal: bool = False


async def echo(request):
    return request


def test_every_declared_request_is_served():
    modules = [
        importlib.import_module(m.name) for m in pkgutil.iter_modules(model.__path__, "rescind_fence.model.")
    ]
    kinds = {kind for module in modules for kind in vars(module).values() if isinstance(kind, type)}
    requests = {kind for kind in kinds if issubclass(kind, Request) and hasattr(kind, "method")}
    assert requests == {route.request for route in ROUTES.values()}


async def test_a_post_takes_its_other_fields_as_a_strict_body():
    endpoint = declared.endpoint(
        Label, Http("POST /intents/{intent}/label", "label", "intents", ("internal",))
    )
    body = msgspec.json.decode(b'{"text": "urgent"}', type=endpoint.body)
    assert await endpoint.handler(echo, intent="i", body=body) == Label("i", "urgent")
    assert (endpoint.answer, endpoint.handler.__doc__) == (str, "Give an intent a label.")
    for refused in (b"{}", b'{"text": "", "internal": true}', b'{"text": "", "intent": "other"}'):
        with pytest.raises(msgspec.ValidationError):
            msgspec.json.decode(refused, type=endpoint.body)


async def test_a_get_takes_them_as_its_query():
    endpoint = declared.endpoint(Label, Http("GET /intents/{intent}/label", "label", "intents", ("tags",)))
    query = msgspec.convert({"text": "null", "internal": "true"}, endpoint.query, strict=False)
    made = await endpoint.handler(echo, intent="i", **msgspec.structs.asdict(query))
    assert (made, endpoint.body) == (Label("i", "null", internal=True), None)


def test_a_request_needs_roles_and_a_method_of_its_own():
    class Open(Request[None], frozen=True):
        method = "test.open"

    with pytest.raises(TypeError, match="must name the `roles`"):
        serves(Open)(echo)
    with pytest.raises(TypeError, match="two actions"):
        serves(ROUTES["hello"].request)(echo)
