"""Every example in the docs is run against a fresh stack, and must print what the page shows."""

import enum
import importlib
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import typer.main

from rescind_controlplane.cli import app
from rescind_controlplane.transports.http import openapi
from scripts.manual import command_line, http_api, links, sdk, staging
from tests.support import forked
from tests.support.paths import ROOT

TOP_PAGES = ["README.md", "CONTRIBUTING.md", "SECURITY.md", "CHANGELOG.md"]
PAGES = [*(ROOT / name for name in TOP_PAGES), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def path_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    """Each is a Python script or a command, with the output shown for it; or a file, with none."""
    blocks = BLOCK.findall(page.read_text())
    for (language, body), (next_language, next_body) in zip(blocks, [*blocks[1:], ("", "")], strict=False):
        if language == "python":
            yield body, next_body if next_language == "text" else ""
        elif language == "yaml":
            yield body, None
        elif language == "console":
            for session in body.split("$ rescind ")[1:]:
                command, _, output = session.partition("\n")
                yield shlex.split(command), output


@pytest.mark.parametrize("page", [it for it in PAGES if it.exists() and any(examples(it))], ids=path_of)
def test_the_examples_print_what_the_page_shows(page, tmp_path):
    env = os.environ | {"RESCIND_DATA": str(tmp_path / "data")}
    with forked.start(["dev", "--json"], env) as dev:
        assert json.loads(dev.process.stdout.readline())["profiles"]
        for example, shown in examples(page):
            if shown is None:
                (tmp_path / example.split()[1]).write_text(example)
                continue
            if isinstance(example, list):
                ended = forked.run(example, env, cwd=tmp_path)
            else:
                named = re.match(r"# (\w+\.py)\n", example)
                (script := tmp_path / (named[1] if named else "example.py")).write_text(example)
                command = [sys.executable, "-W", "error", script]
                ended = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
            # A warning is allowed if the page shows it in full, after the output.
            assert shown.endswith(ended.stderr), ended.stderr
            output = ended.stdout + ended.stderr
            assert ended.returncode == (8 if "reconciliation_required" in shown else 0)
            assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), output, re.DOTALL), output


@pytest.mark.parametrize("page", PAGES, ids=path_of)
def test_links_lead_somewhere(page):
    assert list(links.broken(page)) == []


def test_a_missing_file_or_anchor_is_a_broken_link(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "ROOT", tmp_path.resolve())
    (page := tmp_path / "page.md").write_text(
        "# Use `run`, twice\n[a](#use-run-twice) [b](page.md#gone) ![c](gone.png) [d](..) `[e](code.md)`"
    )
    assert list(links.broken(page)) == ["page.md#gone", "gone.png", ".."]


def test_lists_are_indented_for_the_site():
    written = "Steps:\n1. One\n   - A\n     more\n2. Two"
    assert staging.for_python_markdown(written) == "Steps:\n\n1. One\n    - A\n        more\n2. Two"


def test_the_sdk_reference_names_everything_public(monkeypatch):
    # Unless its legacy tracing is turned off, the A2A SDK warns as it is imported.
    monkeypatch.setenv("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")
    pages = sdk.pages()
    sources = (
        path.relative_to(ROOT / "workers").with_suffix("") for path in ROOT.glob("workers/rescind/**/*.py")
    )
    modules = (".".join(path.parts).removesuffix(".__init__") for path in sources)
    missing = []
    for module in (importlib.import_module(name) for name in modules if "._" not in name):
        for name in getattr(module, "__all__", []):
            title = f"rescind.{name}" if f"{module.__name__}.{name}" in sdk.WITH_A_PAGE else module.__name__
            page = pages[f"sdk/{title.replace('.', '-').lower()}.md"]
            section = page.partition(f"{{#{name}}}")[2].partition("\n## ")[0]
            if not section:
                missing.append(f"{title}.{name}")
            missing += [f"{name}: {it}" for it in members(getattr(module, name)) if it not in section]
    assert missing == []
    assert "async def cancel(" in pages["sdk/rescind-client.md"]
    assert "\ndef cancel(" in pages["sdk/rescind-blocking.md"]


def members(public):
    """What the reference must show of a class: an enum's values, or the attributes that we define."""
    if isinstance(public, enum.EnumType):
        return [f"`{member.name} = {member.value!r}`" for member in public]
    ours = (kind for kind in getattr(public, "__mro__", []) if kind.__module__.startswith("rescind"))
    return [f"`{name}" for kind in ours for name in vars(kind) if name[0] != "_"]


def test_the_command_line_reference_names_every_command():
    def names(name, command):
        yield name
        for child, subcommand in getattr(command, "commands", {}).items():
            yield from names(f"{name} {child}", subcommand)

    [page] = command_line.pages().values()
    assert [name for name in names("rescind", typer.main.get_command(app)) if f"# `{name}`" not in page] == []


def test_the_http_reference_names_every_request():
    [page] = http_api.pages().values()
    paths = openapi.document()["paths"]
    requests = [f"{method.upper()} {path}" for path in paths for method in paths[path]]
    assert [request for request in requests if f"# `{request}`" not in page] == []
