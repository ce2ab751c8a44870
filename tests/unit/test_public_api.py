"""What the SDK offers: its names, their docstrings, and the blocking twins."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import tomllib
from functools import cached_property
from pathlib import Path

import pytest

import rescind


def public_modules(name="rescind"):
    """Found without importing them, since the integrations load whole frameworks."""
    yield name
    for found in pkgutil.iter_modules([str(Path(rescind.__file__).parents[1].joinpath(*name.split(".")))]):
        if not found.name.startswith("_"):
            yield from public_modules(f"{name}.{found.name}")


def function_of(member):
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, cached_property) else getattr(member, "__func__", member)


def documentable(name, value):
    """A class or a function, and each public method or property that the SDK gives a class."""
    if inspect.isclass(value) or inspect.isfunction(value):
        yield name, value
    for attribute in public(value) if inspect.isclass(value) else ():
        member = function_of(inspect.getattr_static(value, attribute, None))
        if inspect.isfunction(member) and member.__module__.startswith("rescind."):
            yield f"{name}.{attribute}", member


def has_own_docstring(value):
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    # A dataclass without one is given its signature.
    return bool(text) and not text.startswith(f"{value.__name__}(")


def public(kind):
    return {name: member for name, member in inspect.getmembers(kind) if not name.startswith("_")}


@pytest.mark.parametrize(
    "pair",
    [
        (rescind.Client, rescind.blocking.Client),
        (rescind.Run, rescind.blocking.Run),
        (rescind.Turn, rescind.blocking.Turn),
    ],
)
def test_the_blocking_classes_have_the_same_names_and_arguments(pair):
    def arguments(kind):
        return {
            name: callable(m)
            and [(p.name, p.kind, p.default) for p in inspect.signature(m).parameters.values()]
            for name, m in public(kind).items()
        }

    assert arguments(pair[0]) == arguments(pair[1])
    assert (
        inspect.signature(rescind.connect).parameters
        == inspect.signature(rescind.blocking.connect).parameters
    )


def test_the_public_names_are_these():
    names = """
        Absent AdmissionLimits Ambiguous Approval Archived ArgumentMatch Artifact ArtifactKind Balance Blocker
        Call Client Committed Conflict Constraint CursorExpired Decision Delivery Difference ERASED Effect
        Erasure Event EventKind Evidence Explanation FeedEntry FeedPage Finding Forbidden Forecast
        FoundOperation GaveUp Grant GroupEntry GroupFence GroupReceipt GroupStatus Guidance Impact
        InboxContext InboxRequest Intent Interpreter Invalid Ledgers Level ListedIntent MemberOutcome
        NameCheck Need NeedKind NextAction NoResult NotCommitted NotFound Operation OperationDetail
        OperationEntry Outcome OutcomePage Outstanding Packet Page Partial PartitionStatus Patch Pending
        PlainReceipt Policy Pot Principal Progress Proposal Question Reading ReasonCode Receipt Refused
        Rehearsal Relation Remedy Replay RequestState RescindError Resource ResultLost Reversibility
        Revocation Revoked Role Run SearchPage SearchResult Setback Source Stamped State StateRef Status Step
        StepState StopKind Task TaskCall TaskCounts TaskFunction TaskState Token Turn TurnEntry TurnState
        Unavailable UndoReport Unknown Unsearched Validity WHOLE_TENANT WaitState Webhook WebhookEvent
        WebhookWithSecret WhenBusy Worker blocking connect effect
    """
    assert (
        sorted(public(rescind).keys() - {"integrations", "targets", "testing", "tools"})
        == sorted(rescind.__all__)
        == names.split()
    )
    errors = [
        member
        for member in public(rescind).values()
        if inspect.isclass(member) and issubclass(member, Exception)
    ]
    assert all(issubclass(error, rescind.RescindError) for error in errors)
    assert {error.__module__ for error in errors} == {"rescind"}


def test_importing_the_sdk_loads_no_server_code():
    script = "import sys, rescind; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    servers = "rescind_controlplane", "rescind_reconciler", "rescind_fence.store"
    unwanted = ("redis", "typer", "rich", "cel", "yaml", "pydantic", "httpx", *servers)
    assert "rescind" in loaded
    assert [name for name in loaded if name.startswith(unwanted)] == []


@pytest.mark.filterwarnings("ignore:Legacy A2A tracing:DeprecationWarning")
@pytest.mark.parametrize("module_name", list(public_modules()))
def test_every_public_name_has_a_docstring_of_its_own(module_name):
    module = importlib.import_module(module_name)
    found = [each for name in module.__all__ for each in documentable(name, getattr(module, name))]
    assert module.__doc__
    assert [name for name, value in found if not has_own_docstring(value)] == []


@pytest.mark.parametrize("kind", [rescind.Client, rescind.Run])
def test_the_class_docstring_lists_every_subject_with_its_module(kind):
    subjects = re.findall(r"^- .*? \(`(\S+)\.py`\): (.*(?:\n  .*)*)", inspect.getdoc(kind), re.MULTILINE)
    listed = [
        (name, "rescind." + path.replace("/", "."))
        for path, names in subjects
        for name in re.findall(r"`(\w+)`", names)
    ]
    offered = {(name, function_of(member).__module__) for name, member in public(kind).items()}
    assert set(listed) <= offered
    assert {module for _, module in listed} == {module for _, module in offered}


def test_the_build_takes_its_version_from_the_package():
    root = Path(__file__).parents[2]
    settings = tomllib.loads((root / "pyproject.toml").read_text())
    source = (root / settings["tool"]["hatch"]["version"]["path"]).read_text()
    assert "version" in settings["project"]["dynamic"]
    assert f'\n__version__ = "{rescind.__version__}"\n' in source
