"""One thing has one name in the SDK, on the command line and over HTTP."""

import inspect
import re
import typing

import pytest
import typer

import rescind
from rescind_controlplane.cli import app
from rescind_controlplane.transports.http import openapi
from rescind_controlplane.transports.http.api import ENDPOINTS

# Commands with subcommands, and `search`, spell a method differently.
SPELT = {
    "search": "search_operations",
    **{f"group {verb}": f"{verb}_group" for verb in ("cancel", "pause", "resume")},
    "group get": "group",
    "group receipt": "group_receipt",
    "group outcomes": "group_outcomes",
    "group export": "export_group",
    "group list": "list_groups",
    "policy get": "policy",
    **{f"policy {verb}": f"{verb}_policy" for verb in ("apply", "check")},
    **{f"token {verb}": f"{verb}_token" for verb in ("create", "rotate", "revoke")},
    "token list": "list_tokens",
    **{f"webhook {verb}": f"{verb}_webhook" for verb in ("add", "test", "rotate", "remove")},
    "webhook list": "list_webhooks",
    "webhook get": "webhook",
}


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for inner, each in getattr(command, "commands", {"": command}).items():
            spelt = f"{name} {inner}".strip()
            yield SPELT.get(spelt, spelt.replace("-", "_")), each


def keywords(method):
    """What a method takes by keyword alone, with any options that it unpacks."""
    found, hints = set(), typing.get_type_hints(method)
    for name, parameter in inspect.signature(method).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            found.add(name)
        elif parameter.kind is parameter.VAR_KEYWORD:
            found |= typing.get_args(hints[name])[0].__annotations__.keys()
    return found


def test_a_command_has_an_option_for_each_keyword_of_its_method():
    lacking = {}
    for name, command in commands():
        if method := getattr(rescind.Client, name, None):
            options = {option.lstrip("-").replace("-", "_") for p in command.params for option in p.opts}
            if left := {word for word in keywords(method) if not {word, word.removesuffix("s")} & options}:
                lacking[name] = left
    assert lacking == {
        # `--all`, `--effect` with `--target`, and `--class` stand for these.
        "inbox": {"states"},
        "create_token": {"grants", "worker_class"},
        # The command draws a bar; and prints the whole history.
        "group_receipt": {"progress"},
        "history": {"limit"},
    }


def test_an_endpoint_is_named_as_its_method_and_takes_the_same_keywords():
    def own(endpoint):
        return endpoint.section in ("agents", "tools", "checks") or "tenant" in endpoint.name

    unmatched = {e.name for e in ENDPOINTS if not own(e) and not hasattr(rescind.Client, e.name)}
    assert unmatched == {"me", "intent_inbox", "propose", "plain_group_receipt"}
    for name in ("create", "submit", "supersede", "reopen", "cancel", "undo", "list", "tasks", "budget"):
        [endpoint] = [e for e in ENDPOINTS if e.name == name]
        fields = {*endpoint.query.__struct_fields__, *getattr(endpoint.body, "__struct_fields__", ())}
        # That one is the If-Match header.
        assert keywords(getattr(rescind.Client, name)) - fields <= {"expected_version"}, name


def test_schemas_have_names_that_a_generated_client_can_use():
    # Two types with one name are both given their modules' paths.
    names = openapi.document()["components"]["schemas"]
    assert [name for name in names if not re.fullmatch("[A-Z][A-Za-z]+", name)] == []
    assert all(endpoint.body.__name__.endswith("Body") for endpoint in ENDPOINTS if endpoint.body)


@pytest.mark.parametrize("kind", [rescind.Client, rescind.Run])
def test_what_a_method_returns_can_be_imported(kind):
    def classes(hint):
        yield typing.get_origin(hint) or hint
        for inner in typing.get_args(hint):
            yield from classes(inner)

    methods = [m for name, m in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")]
    returned = {each for m in methods for each in classes(typing.get_type_hints(m)["return"])}
    ours = {each for each in returned if inspect.isclass(each) and each.__module__.startswith("rescind")}
    assert rescind.Intent in ours
    assert [each for each in ours if getattr(rescind, each.__name__, None) is not each] == []
