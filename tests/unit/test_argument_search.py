"""Which stored arguments have the value that a person typed."""

from datetime import date
from decimal import Decimal
from uuid import UUID

import msgspec
import pytest
from pydantic import SecretStr

from rescind._client.search import _as_text
from rescind._values.encoding import Encoder
from rescind._values.stored import Encoded
from rescind_fence.rules.argument_search import Wanted, abridged

ID = UUID("0a1b2c3d-0000-4000-8000-00000000abcd")

# What is searched for, the values that it finds, and some that it does not.
CASES = [
    (
        " 881\n",
        [881, 881.0, "881", " 881 ", Decimal("881.00"), "881.0"],
        [8810, 88.1, -881, "0881", "no. 881"],
    ),
    ("0881", ["0881"], [881, "881"]),
    (1000, [1e3, Decimal("1E+3")], ["1e3", 100, 1]),
    (0, [0, -0.0, "0", Decimal("0.00")], [False, None, ""]),
    (1, [1], [True]),
    (True, [True, "true"], [1]),
    ("null", [None], [0]),
    (0.1, [0.1, Decimal("0.10")], [0.1 + 1e-16]),
    ("0.00000015", [1.5e-7, Decimal("1.5E-7")], [1.5]),
    (2**70 + 1, [2**70 + 1, str(2**70 + 1)], [2**70, float(2**70)]),
    (Decimal("-5.10"), [-5.1, "-5.1"], [5.1]),
    ("Zoe\u0308", ["Zo\u00eb", "ZO\u00cb", "zoe\u0308"], ["Zoe", "Zo\u00ebs"]),
    ("STRASSE", ["Stra\u00dfe"], ["Strase"]),
    ('a "b"\\\n\u00e9.*', ['a "b"\\\n\u00e9.*'], ['a "b"\\\n\u00e9xx']),
    (ID, [ID, str(ID).upper()], [str(ID)[:-1]]),
    (date(2030, 1, 2), [date(2030, 1, 2)], [date(2030, 1, 3)]),
    ("hunter2", ["hunter2"], [SecretStr("hunter2")]),
    ("secret", ["secret"], [SecretStr("x")]),
    ("**********", [], ["**********"]),
    ("Decimal", [], [Decimal(1)]),
    ("what", [], [{"what": 1}]),
]


def stored(**arguments):
    return msgspec.json.encode(Encoded(*Encoder().encode(arguments)).stored).decode()


@pytest.mark.parametrize(("value", "equal", "others"), CASES, ids=[ascii(case[0]) for case in CASES])
def test_a_value_finds_what_equals_it_and_nothing_else(value, equal, others):
    wanted = Wanted(_as_text(value))
    found = [bool(wanted.matches(stored(what=each))) for each in (*equal, *others)]
    assert found == [True] * len(equal) + [False] * len(others)


def test_a_name_is_any_part_of_the_path():
    text = stored(order={"id": 881, "lines": [{"sku": 1}, {"sku": "881"}]}, cents=(881,), counts={881: 2})

    def paths(name):
        return [match.path for match in Wanted("881", name).matches(text)]

    assert paths(None) == ["order.id", "order.lines[1].sku", "cents[0]", "counts"]
    assert paths(" Order ") == ["order.id", "order.lines[1].sku"]
    assert paths("sku") == paths("lines.sku") == paths("order.lines[1].sku") == ["order.lines[1].sku"]
    assert paths("ord") == paths("order.sku") == []


def test_only_a_part_that_could_hide_a_match_makes_a_search_incomplete():
    def large(preview):
        return msgspec.json.encode({"rows": {"$omitted": "too large", "preview": preview}}).decode()

    texts = large("[1,2"), stored(thing=object()), large("Dear"), stored(key=SecretStr("x")), stored(n=1)
    assert [abridged(text) for text in texts] == [True, True, False, False, False]
    assert not Wanted("Dear").matches(large("Dear"))
