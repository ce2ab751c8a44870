"""What equality overlooks in the standard library's types comes back too, or is refused."""

from collections import OrderedDict, defaultdict, deque
from datetime import UTC, datetime, time
from pathlib import Path, PureWindowsPath
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import pytest
from pydantic import BaseModel

import rescind
from rescind import _values


class Holder(BaseModel):
    value: Any


def there_and_back(value, annotation):
    stored = msgspec.json.decode(msgspec.json.encode(_values.dump("it", value, annotation).stored))
    return _values.restore("it", _values.Encoded.of_stored(stored), annotation)


@pytest.mark.parametrize(
    "value",
    [
        defaultdict(list, a=[1]),
        defaultdict(int),
        defaultdict(None, a=1),
        deque([1], maxlen=2),
        deque(maxlen=0),
        deque([1]),
        datetime(2030, 10, 27, 2, 30, fold=1),  # noqa: DTZ001
        datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=UTC),
        datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        time(2, 30, fold=1),
        Path("/srv/a b"),
        PureWindowsPath("C:/a"),
    ],
    ids=repr,
)
def test_it_comes_back_as_it_was(value):
    for annotation in (None, Any, type(value)):
        assert repr(there_and_back(value, annotation)) == repr(value)
    assert repr(there_and_back(Holder(value=[value]), Holder).value) == repr([value])


@pytest.mark.parametrize("base", [dict, OrderedDict, list, tuple, set, deque, None])
def test_a_subclass_or_a_factory_whose_behaviour_would_be_lost_is_refused(base):
    value = type("Special", (base,), {})() if base else defaultdict(lambda: 1)
    for annotation in (None, Any):
        with pytest.raises(rescind.Invalid, match="'rows'"):
            there_and_back({"rows": value}, annotation)
