"""Every example in the docs is run against a fresh stack, and must print what the page shows."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import typer.main

import rescind
from rescind_controlplane.cli import app
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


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


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_print_what_the_page_shows(page, tmp_path):
    env = os.environ | {"RESCIND_DATA": str(tmp_path / "data")}
    with Child([*RESCIND, "dev", "--json"], env=env, stdout=subprocess.PIPE) as dev:
        assert json.loads(dev.process.stdout.readline())["profiles"]
        for example, shown in examples(page):
            if shown is None:
                (tmp_path / example.split()[1]).write_text(example)
                continue
            if isinstance(example, list):
                command = [*RESCIND, *example]
            else:
                named = re.match(r"# (\w+\.py)\n", example)
                (script := tmp_path / (named[1] if named else "example.py")).write_text(example)
                command = [sys.executable, "-W", "error", script]
            ended = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
            assert ended.stderr == ""
            assert ended.returncode == (8 if "reconciliation_required" in shown else 0)
            assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), ended.stdout, re.DOTALL), (
                ended.stdout
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text())
    ):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_references_name_everything_public():
    def missing(names, *pages):
        quoted = " ".join(
            re.findall(r"`[^`\n]+`", "".join((ROOT / "docs" / page).read_text() for page in pages))
        )
        return [name for name in names if not re.search(rf"\b{name}\b", quoted)]

    members = [
        name for kind in (rescind.Client, rescind.Run, rescind.Token) for name in dir(kind) if name[0] != "_"
    ]
    pages = "sdk.md", "tasks.md", "many-at-once.md", "steering.md", "policy.md", "undo.md"
    assert missing([*rescind.__all__, *members], *pages) == []
    enums = (
        *(rescind.ArtifactKind, rescind.Validity, rescind.Relation, rescind.Guidance, rescind.Blocker),
        *(rescind.RequestState, rescind.StepState, rescind.WaitState, rescind.Remedy),
        rescind.ReasonCode,
        rescind.NextAction,
        rescind.EventKind,
        rescind.Outcome,
        rescind.Status,
        rescind.State,
        rescind.TaskState,
        rescind.StopKind,
        rescind.Pot,
    )
    assert missing([value for enum in enums for value in enum], *pages, "guarantees.md") == []
    assert missing(typer.main.get_command(app).commands, "cli.md") == []
