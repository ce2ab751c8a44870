import pytest

import rescind
from rescind_controlplane.cli.id_lists import read_ids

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
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(data):
    assert read_ids(data) == IDS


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
        (b"a\nid\nb\n", None, ["a", "id", "b"]),
    ],
)
def test_nothing_is_lost_where_a_column_is_named_or_an_id_is_awkward(data, column, ids):
    assert read_ids(data, column) == ids


@pytest.mark.parametrize(
    ("data", "column", "cause"),
    [
        (b"o-1,order\no-2,intent\no-3,order\n", None, "several columns"),
        (b"eu|\no-2\n", None, "several columns"),
        (b"", None, "no ids"),
        (b"id\n\n", None, "no ids"),
        (b"a,1\nb,2\n", None, "'a,1' has several columns"),
        (b"id,total\na,1\n", "order", "no column is headed 'order'"),
        (b"total,id\n1,a\n2\n", None, "'2' has no id in column 2"),
        (b'"a\nb\n', None, "not valid CSV"),
        (b"PK\x03\x04", None, "save the sheet as CSV"),
        ("a\nb".encode("utf-16-le"), None, "not text"),
    ],
)
def test_a_list_that_could_mean_two_things_is_refused_with_the_way_out(data, column, cause):
    with pytest.raises(rescind.Invalid, match=cause):
        read_ids(data, column)
