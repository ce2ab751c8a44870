"""The export as a stored format and as a file that people hand over, and the commands that read it."""

import asyncio
import copy
import json
import subprocess
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

import rescind
from rescind import TaskCall
from rescind._client.forensics import HistoryCalls
from rescind_controlplane.cli import app
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_fence import limits
from rescind_fence.forensics import explanation, export
from rescind_fence.limits import UNPRINTABLE
from tests.support.harness import perform
from tests.support.replay_recorder import replayed

# Written by the release that introduced the format. Never regenerate it: later ones must go on reading it.
STORED = Path(__file__).parent / "exports" / "format-1.jsonl"
TEXT = STORED.read_text()
LINES = TEXT.splitlines(keepends=True)
HOSTILE = "Pay Zoë\u2028500 € \x1b[31m[bold]\u202e"


def explained(lines):
    _, versions, fold = export.read(lines)
    return explanation.explain(fold, "pay", versions)


def changed(number, old, new):
    assert old in LINES[number - 1]
    return [*LINES[: number - 1], LINES[number - 1].replace(old, new), *LINES[number:]]


def offline(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_format_1_opens():
    statuses = [replayed(LINES, at).status for at in (6, 7, 8, 10, 11)]
    assert statuses == ["active", "cancel_requested", "cancelling", "cancelling", "cancelled"]
    found = explained(LINES)
    [attempt], [origin], [run] = found.operation.attempts, found.versions, found.runs
    assert (attempt.state, attempt.settled, attempt.admitted.approval) == ("committed", 10, "5fa4717c478f")
    assert (origin.version.objective, origin.replaced.sequence) == (HOSTILE, 7)
    assert [(heard.epoch, heard.via, heard.sequence) for heard in run.learned] == [(2, "event", 9)]


def test_what_a_later_release_may_add_is_passed_over():
    rows = [json.loads(line) | {"novel": 1} for line in LINES]
    for row in rows:
        row.get("details", {})["novel"] = [1]
    rows.insert(3, {"type": "signature"})
    assert explained(map(json.dumps, rows)) == explained(LINES)

    found = explained(changed(15, "reconciliation_finished", "audited"))
    assert (found.unknown_kinds, "'audited'" in found.sentences[-1]) == ({"audited": 1}, True)
    assert replayed(changed(13, '"state":"committed"', '"state":"escrowed"')).status == "cancelling"


def test_order_is_by_sequence_even_if_the_clock_stepped_back():
    found = explained(changed(13, "2026-12-25", "2026-12-24"))
    assert found.survivors == explained(LINES).survivors
    told = [int(s.split()[1][:-1]) for s in found.sentences if s.startswith("Event ")]
    assert told == [3, 4, 5, 6, 7, 9, 10]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "it is empty"),
        (LINES[:-1], "line 15: the file stops after 12 events.*cut short"),
        ([*LINES[:8], LINES[8][:50]], "line 9: it is not JSON.*cut or changed"),
        (LINES[1:], "line 1: an export begins with"),
        (LINES[:6] + LINES[7:], "line 7: event 5 stands where event 4 should; a line is missing"),
        (LINES[:7] + LINES[6:], "line 8: event 4 stands where event 5 should; a line is repeated"),
        ([*LINES[:5], LINES[6], LINES[5], *LINES[7:]], "line 6: event 4 .* out of order"),
        (LINES[:-2] + LINES[-1:], "line 15: the export had 2 versions and 12 events.* has 2 and 11"),
        (LINES[:1] + LINES[2:], "line 2: version 2 stands where version 1 should"),
        (LINES[:2] + LINES[3:], "line 9: the event is of version 2, which no line above gives"),
        (LINES + LINES, "line 17: there is more after"),
        (LINES[:5] + LINES, "line 6: another export begins"),
        (changed(1, '"format":1,"tenant"', '"format":2,"owner"'), "line 1: the export is in format 2"),
        (changed(4, '"event"', '"Event"'), "line 5: .*line 4 was passed over, since its type is 'Event'"),
        (changed(5, "order-7", "order-8"), "line 5: the event is of intent 'order-8'"),
        (changed(5, '"epoch":1', '"epoch":"1"'), r"line 5: malformed event line: .*\$.epoch"),
        (changed(5, '000Z"', '000"'), "line 5: the time .* has no zone"),
        (changed(13, '"attempt":1', '"attempt":2'), "line 13: event 10 .* attempt 2, which was never"),
        (changed(12, '"via":"event"', '"via":7'), r"line 12: event 9 .* malformed details.*\$.via"),
        (['{"items": []}'], 'line 1: it is not an object with a "type"'),
        (["[" * 100_000], "line 1: it is not JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_the_cause(lines, message):
    with pytest.raises(rescind.Invalid, match=message):
        export.read(lines)


def test_a_cut_file_is_refused_even_when_the_moment_asked_for_is_in_it():
    with pytest.raises(rescind.Invalid, match="cut short"):
        export.read(LINES[:-1], 2)


def test_no_value_in_any_field_gives_anything_but_an_answer_or_an_error_of_ours():
    rows, outcomes = [json.loads(line) for line in LINES], set()
    for number, row in enumerate(rows):
        for inside, name in [(False, n) for n in row] + [(True, n) for n in row.get("details", ())]:
            for value in (None, -1, 0, 2, 2**70, "", "x", "0001-01-01T00:00:00+23:00", [], {}):
                edited = copy.deepcopy(row)
                (edited["details"] if inside else edited)[name] = value
                lines = [*LINES[:number], json.dumps(edited), *LINES[number + 1 :]]
                try:
                    replayed(lines), explained(lines)
                    outcomes.add("read")
                except (rescind.Invalid, rescind.NotFound) as error:
                    outcomes.add(error.code)
    assert outcomes >= {"read", "invalid"}


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \n\n").encode(),
        TEXT.rstrip().encode(),
        # As `jq -c` leaves it, with a live U+2028.
        "".join(json.dumps(json.loads(line), ensure_ascii=False) + "\n" for line in LINES).encode(),
    ],
    ids=["bom", "powershell", "big-endian", "cr", "blank-lines", "no-last-newline", "unescaped"],
)
def test_a_file_reads_the_same_however_it_was_saved(data, tmp_path):
    (file := tmp_path / "saved.jsonl").write_bytes(data)
    printed = json.loads(offline("explain", "pay", "--from", file, "--json"))
    assert msgspec.convert(printed, rescind.Explanation) == explained(LINES)


def test_the_commands_name_what_is_wrong(tmp_path):
    (latin := tmp_path / "latin.jsonl").write_bytes(TEXT.replace("\\u00eb", "ë").encode("latin-1"))
    for arguments, message in (
        (["replay"], "name an intent, or an export"),
        (["explain", "pay"], "give an intent and an operation's key"),
        (["replay", "order-8", "--from", STORED], "an export of intent 'order-7', not 'order-8'"),
        (["replay", "--from", STORED, "--at", 13], "no event 13; the last is 12"),
        (["explain", "order-7", "typo", "--from", STORED], "no operation 'typo'"),
        (["replay", "--from", tmp_path], "cannot be read: Is a directory"),
        (["replay", "--from", latin], "latin.jsonl: line 2: it is not UTF-8"),
    ):
        with pytest.raises(rescind.RescindError, match=message):
            offline(*arguments)


async def test_the_commands_agree_live_and_from_an_export_and_text_stays_text(world, cli, tmp_path):
    intent, profile = await world.intent(HOSTILE), await world.profile("worker")
    agent = await world.enter_async_context(rescind.connect(profile.url, profile.token))
    pay = rescind.effect(name="pay")(lambda op, card: "secret result")
    await perform(agent, intent, pay("secret card"), "[red]pay")
    await world.owner.cancel(intent, reason=HOSTILE)
    await world.receipt_when(intent, lambda receipt: receipt.reconciled)

    (file := tmp_path / "export.jsonl").write_text(exported := await cli("export", intent))
    assert exported.isascii()
    assert json.loads(exported.split("\n")[0])["tenant"] == world.tenant
    assert [found for found in ("secret", profile.token) if found in exported] == []
    nowhere = {"RESCIND_URL": "", "RESCIND_TOKEN": ""}
    for command, rest in (("replay", []), ("replay", ["--at", "3", "--json"]), ("explain", ["[red]pay"])):
        live = await cli(command, intent, *rest)
        assert await cli(command, *rest, "--from", file, **nowhere) == live
        if "--json" not in rest:
            assert not UNPRINTABLE.search(live.replace("\n", ""))
            assert "[red]pay" in live
            assert r"\u2028500 € \x1b[31m[bold]\u202e" in live


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
async def test_an_export_to_a_full_disk_says_that_it_is_incomplete(world, cli):
    command = [*RESCIND, "export", await world.intent()]

    def run():
        with Path("/dev/full").open("w") as full:
            return subprocess.run(command, env=cli.env, stdout=full, stderr=subprocess.PIPE, text=True)

    ended = await asyncio.to_thread(run)
    assert (ended.returncode, len(ended.stderr.splitlines())) == (1, 1)
    assert "No space left on device, so what was being written is incomplete" in ended.stderr


async def test_a_long_history_is_read_a_page_at_a_time_and_stays_whole_while_it_changes(world):
    intent, asked = await world.intent(), []
    run, _ = await world.idle_run(await world.connect(), intent, scope="steady")
    for _ in range(limits.PAGE_ITEMS + 10):
        await run.spawn(TaskCall("later", {}))

    class Bare(HistoryCalls):
        def __init__(self):
            pass

        async def _call(self, request):
            asked.append(request.method)
            return await world.owner._call(request)

    stream = Bare().export(intent)
    lines = [await anext(stream) for _ in range(5)]
    assert asked.count("history.read") == 1
    await world.owner.amend(intent, expected_version=1, scope="other", objective="Changed meanwhile")
    lines += [line async for line in stream]

    [amended] = await world.events(intent, "amended")
    assert asked.count("history.read") == 2
    assert replayed(lines) == await Bare().replay(intent, at=amended.sequence - 1)
