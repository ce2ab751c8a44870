import csv
import io
import random

import pytest

import rescind
from rescind_controlplane.cli.inputs.id_lists import read_ids, read_operations

IDS = ["order-1", "007", "café"]


@pytest.mark.parametrize(
    "data",
    [
        "order-1\n007\ncafé".encode(),
        "\ufefforder-1\r\n\r\n  007 \r\ncafé\r\norder-1\r\n".encode(),
        "order-1\r007\rcafé\r".encode(),
        "ID\norder-1\n007\ncafé\n".encode("utf-16"),
        '"Intent ID"\n"order-1"\n"007"\n"café"\n'.encode("cp1252"),
        "order-1,\n007,\n,\ncafé,\n".encode(),
        'id,intent_id,note\n1,order-1,"a, b"\n,,\n2,007,"two\nlines"\n3,café,\n'.encode(),
        "sep=;\nOrders to stop\n\namount;id\n1,50;order-1\n2,00;007\namount;id\n3,10;café\n".encode(),
        "note\tIntent\nx, y\torder-1\n\t007\nz\tcafé\n".encode(),
        "order-1\n007\ncafé\n".encode("utf-16-le"),
        "order-1\n007\nIntent ID\ncafé\n".encode(),
        "id\norder-1\n007\nintent id\ncafé\n".encode(),
        "\ufeffid\norder-1\n\ufeffid\n007\ncafé\n".encode(),
        "id,note\norder-1,x\n007,y\nnote,intent_id\nz,café\n".encode(),
        "id,note\norder-1,x\nTotal,1\n\nThe second export\nrow,amount,intent\n1,2,007\n2,3,café\n".encode(),
        "order-1\nid,note\n007,x\ncafé,y\n".encode(),
        "id,kind\norder-1,intent\n007,id\ncafé,order\n".encode(),
        "Report\nMade by:,ana\nnote,id\nx,order-1\ny,007\nz,café\nTotal,3\n".encode(),
        "Please stop these:\n```text\norder-1\n007\ncafé\n```\nThanks a lot\n".encode(),
        "# urgent\norder-1\n007\ncafé\nTotal: 3\n".encode(),
        "| id | note |\n|:--|--|\n| `order-1` | x, y |\n| 007 | |\n| **café** | z |\n".encode(),
        "   id    | n\n---------+---\n order-1 | 1\n 007     | 2\n café    | 3\n(3 rows)\n".encode(),
        "- order-1\n- 007\n- café\n".encode(),
        'id\norder-1\n"=""007"""\ncafé\u200b\n'.encode(),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(data):
    assert read_ids(data).items == IDS


@pytest.mark.parametrize(
    ("data", "column", "ids"),
    [
        (b"Order no.,total\na,1\nb,2\n", "order no", ["a", "b"]),
        (b"To stop\nOrder\na\n", "Order", ["a"]),
        (b"To stop\nintent id\na\n", None, ["a"]),
        (b"1,a\n2,b\n", "2", ["a", "b"]),
        (b"n,id\n1,a\n", "2", ["a"]),
        (b'a,b\n"c\n', "0", ["a,b", '"c']),
        (b'"a,b"\nc\n', None, ["a,b", "c"]),
        (b"total-1\ntotals/eu\norder 7\n", None, ["total-1", "totals/eu", "order 7"]),
        (b"order 1\n\norder 2\n", None, ["order 1", "order 2"]),
        (b"Total\n```\n- a\n", "0", ["Total", "```", "- a"]),
        (b"1,a\nn,id\n2,b\n", "2", ["a", "b"]),
        (b"Stop these\n- a\n- [ ] b\n", None, ["Stop these", "a", "b"]),
        (b"1. a\nb\nc\n", None, ["1. a", "b", "c"]),
        (b"a\nid\nb\n", None, ["a", "b"]),
    ],
)
def test_nothing_is_lost_where_a_column_is_named_or_an_id_is_awkward(data, column, ids):
    assert read_ids(data, column).items == ids


@pytest.mark.parametrize(
    ("data", "column", "cause"),
    [
        (b"o-1,order\no-2,intent\no-3,order\n", None, "several columns"),
        (b"eu|\no-2\n", None, "several columns"),
        (b"", None, "no ids"),
        (b"id\n\n", None, "no ids"),
        (b"a,1\nb,2\n", None, "line 1, 'a,1', has several columns"),
        (b"id,total\na,1\n", "order", "no column is headed 'order'"),
        (b"total,id\n1,a\n2\n", None, "line 3, '2', has no id in column 2"),
        (b'"a\nb\n', None, "not valid CSV"),
        (b"PK\x03\x04", None, "save the sheet as CSV"),
        (b"\xd0\xcf\x11\xe0", None, "save the sheet as CSV"),
        (b"a\0\1\2\nb", None, "not text"),
        (b"a,x\nb,y\nintent id,note\nc,z\n", None, "line 1.* above the heading on line 3"),
        (b"id,note\na,x\namount,intent\n", None, "line 3.* an entry or a new heading"),
        (b"id,id\na,b\n", None, "two columns headed 'id'"),
        (b"note,id\nx,a\ny, z,b\n", None, "line 3.* more columns than the heading"),
        (b"id,note\na,x\nb,yc,z\nd,w\n", None, "line 3.* two files were joined"),
        (b"a,x\nb,yc,z\nd,w\n", "1", "line 2.* two files were joined"),
        (b"id,n\na,1\nb,2\nid;n\nc;3\n", None, "line 4.* one delimiter throughout"),
        (b"id,n\na,1\nid;n\nb;2\n", None, "throughout"),
        (b'id\n"a\nb"\n', None, "line 2.* closed only on a later line"),
        (b"order,n\na,1\nid,n\nb,2\n", "order", "line 3.* another table"),
    ],
)
def test_a_list_that_could_mean_two_things_is_refused_with_the_way_out(data, column, cause):
    with pytest.raises(rescind.Invalid, match=cause):
        read_ids(data, column)


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_the_notes_hold_the_ids_come_back(delimiter):
    rng = random.Random(delimiter)
    notes = ["", "x", "a, b", "a; b; c", "a|b", 'a "b"', "two\nlines", "1,50", "id", "Total", "it's"]
    for _ in range(100):
        ids, width = [f"o-{n}" for n in range(rng.randint(3, 9))], rng.randint(1, 3)
        position, sheet = rng.randint(0, width), io.StringIO()
        for id in ["intent id", *ids]:
            others = [rng.choice(notes) if id in ids else f"note {'abc'[n]}" for n in range(width)]
            csv.writer(sheet, delimiter=delimiter).writerow([*others[:position], id, *others[position:]])
        assert read_ids(sheet.getvalue().encode()).items == ids, sheet.getvalue()


def test_an_operation_is_no_heading_for_what_its_cells_say():
    sheet = b"intent,key,note\no-1,key,intent id\no-2,k,x\n"
    assert read_operations(sheet, "committed").items == [("o-1", "key"), ("o-2", "k")]
    with pytest.raises(rescind.Invalid, match=r"line 2.* an entry or a new heading"):
        read_operations(sheet.replace(b"o-1", b"alpha"), "committed")


async def test_an_operation_may_have_a_note_of_several_lines_before_it(cli, world, tmp_path):
    await world.intent(id="a")
    (file := tmp_path / "sheet.csv").write_text('note,intent,key\n"two\nlines",a,k\n')
    assert await cli("resolve-many", file, "committed", "-r", "seen", "--dry-run", "--json") == [["a", "k"]]


async def test_every_line_that_is_not_cancelled_is_named(cli, world, tmp_path):
    for id in ("a", "b"):
        await world.intent(id=id)
    (file := tmp_path / "stop.txt").write_text("To stop\na\nintent id\nb\nTotal: 2\n")
    account = await cli("cancel-many", file, "--json")
    assert list(account["found"]) == ["a", "b"]
    assert [(each["line"], each["taken_for"]) for each in account["passed_over"]] == [
        (1, "a title"),
        (3, "a heading"),
        (5, "a total"),
    ]


@pytest.mark.parametrize(
    ("command", "text", "id"),
    [
        ("cancel-many", "order 1\nintent id\na\n", "order 1"),
        ("cancel-many", 'id,note\na,"x\nb,y\nc,z"\n', "b"),
        ("cancel-many", 'id,note\na,"5 inch\nb\na,6"\n', "b"),
        ("cancel-many", 'note,id\n"x,b\nz",a\n', "b"),
        ("cancel-many", 'id,note\na,x\nTotal,"1\nb,2"\n', "b"),
        ("cancel-many", "```order_1\na\n```\n", "order_1"),
        ("cancel-many", "alpha,intent\nbeta,a\n", "alpha"),
        ("undo-many", "a\ntotal\n", "total"),
    ],
)
async def test_an_intent_is_never_taken_for_a_title_a_total_or_a_note(
    cli, world, tmp_path, command, text, id
):
    for each in ("a", id):
        await world.intent(id=each)
    (file := tmp_path / "stop.txt").write_text(text)
    assert f"{id!r} is the id of an intent" in await cli(command, file, exits=2)
    assert (await world.owner.get("a")).status == "active"
