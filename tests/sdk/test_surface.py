import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import rescind
from tests.support.shop import charge_effect


@pytest.fixture
def client(deployment):
    with rescind.blocking.connect(
        deployment.nats.url("people"), deployment.root_token, timeout=20
    ) as connected:
        yield connected


def public(kind):
    return {name: member for name, member in inspect.getmembers(kind) if not name.startswith("_")}


@pytest.mark.parametrize(
    "pair", [(rescind.Client, rescind.blocking.Client), (rescind.Run, rescind.blocking.Run)]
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


def test_threads_share_a_run_and_all_learn_of_its_end(client, bank):
    intent, charge = client.create("Pay").id, charge_effect(bank.port)

    def work():
        with client.run(intent, version=1) as run, ThreadPoolExecutor(4) as threads:
            list(
                threads.map(
                    lambda n: run.within(f"part-{n}").perform(charge(intent, n), key=f"pay-{n}"), range(4)
                )
            )
            sleepers = [threads.submit(run.token.sleep, 3600) for _ in range(4)]
            client.cancel(intent)
            assert [type(sleeper.exception()) for sleeper in sleepers] == [rescind.Revoked] * 4

    with pytest.raises(rescind.Revoked, match="cancelled"):
        work()
    assert sorted(bank.paid(intent)) == [0, 1, 2, 3]
    assert client.receipt(intent).counts["committed"] == 4
    assert next(client.watch(intent)).kind == "created"
    assert client.replay(intent, at=1).status == "active"
    assert client.explain(intent, "pay-0").operation.state == "committed"
    assert list(client.export(intent))[-1].startswith('{"type":"end"')


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_bodys_error_passes_through_and_the_run_is_closed(client, deployment, error):
    intent = client.create("Pay").id
    with (
        pytest.raises(error),
        rescind.blocking.connect(deployment.nats.url("people"), deployment.root_token) as worker,
        worker.run(intent, version=1),
    ):
        raise error
    assert client.history(intent)[-1].kind == "run_ended"


def test_the_public_names_are_these():
    names = """
        Absent AdmissionLimits Ambiguous Approval Archived Artifact ArtifactKind Balance Blocker Call Client
        Committed Conflict Constraint Decision Difference Effect Event EventKind Evidence Explanation Finding
        Forbidden Forecast FoundOperation GaveUp Grant GroupFence GroupReceipt GroupStatus Guidance Impact
        InboxRequest Intent Interpreter Invalid Ledgers Level NextAction NoResult NotCommitted NotFound
        Operation OperationDetail OperationEntry Outcome Packet Page Partial PartitionStatus Patch Pending
        Policy Pot Principal Progress Proposal Question Reading ReasonCode Receipt Refused Rehearsal Relation
        Remedy Replay RequestState RescindError Resource ResultLost Reversibility Revocation Revoked Role Run
        Source Stamped State StateRef Status Step StepState StopKind Task TaskCall TaskCounts TaskFunction
        TaskState Token Unavailable UndoReport Unknown Validity WHOLE_TENANT WaitState Worker blocking connect
        effect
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
    unwanted = ("redis", "typer", "rich", "cel", "yaml", "pydantic", *servers)
    assert "rescind" in loaded
    assert [name for name in loaded if name.startswith(unwanted)] == []
