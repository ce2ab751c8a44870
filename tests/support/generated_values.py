"""Seeded types and values, and a description of a value that does not rely on the SDK's own equality."""

import dataclasses
import enum
import itertools
import random
import uuid
from collections import OrderedDict, deque
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import pydantic


class Colour(enum.Enum):
    RED = 1
    GREEN = "green"


class Point(NamedTuple):
    x: int
    when: date


HASHABLE = [
    (int, [0, -7, 2**70]),
    (str, ["", "zoë", "2020-01-01", "**********", "$exact", "$omitted", "$value"]),
    (float, [0.5, 5.0, 1e300]),
    (bool, [True, False]),
    (bytes, [b"", b"text", b"\x89PNG\xff"]),
    (Decimal, [Decimal("5.10"), Decimal("-1E+3")]),
    (uuid.UUID, [uuid.UUID(int=7), uuid.UUID(int=2**100)]),
    (date, [date(2031, 2, 3), date(1999, 12, 31)]),
    (timedelta, [timedelta(days=400, microseconds=3), timedelta(seconds=-1)]),
    (
        datetime,
        [
            datetime(2031, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
            datetime.min.replace(tzinfo=UTC),
        ],
    ),
    (Colour, list(Colour)),
    (Point, [Point(1, date(2030, 1, 1)), Point(-1, date(2030, 1, 2))]),
]
# pydantic alone knows how to write these.
IN_MODELS = [
    (pydantic.HttpUrl, [pydantic.HttpUrl("https://example.com/a?b=1")]),
    (PurePosixPath, [PurePosixPath("/srv/a b")]),
]
UNTYPED = [None, 5, 5.0, "5", (1, [2, (3,)]), {2: "b", 1: b"a"}, {"z": {3, "a"}, "a": None}, {date.max: 1}]


class Generator:
    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), itertools.count()

    def sample(self):
        annotation, make = self._type(3)
        return annotation, make()

    def _type(self, depth):
        """An annotation, and a function that makes values of it."""
        kinds = [self._container] * 2 + [self._union, self._model, self._model, self._dataclass, self._struct]
        if depth and self.random.random() < 0.2 + depth / 4:
            return self.random.choice(kinds)(depth - 1)
        return self._one_of([*HASHABLE, (Any, UNTYPED)])

    def _one_of(self, table):
        annotation, values = self.random.choice(table)
        return annotation, lambda: self.random.choice(values)

    def _container(self, depth):
        (item, make), (other, make_other) = self._type(depth), self._type(depth)
        key, make_key = self._one_of(HASHABLE[:-1])

        def some(one):
            return [one() for _ in range(self.random.randrange(4))]

        def pairs():
            return some(lambda: (make_key(), make()))

        return self.random.choice(
            [
                (list[item], lambda: some(make)),
                (deque[item], lambda: deque(some(make))),
                (tuple[item, ...], lambda: tuple(some(make))),
                (tuple[item, other], lambda: (make(), make_other())),
                (set[key], lambda: set(some(make_key))),
                (frozenset[key], lambda: frozenset(some(make_key))),
                (dict[key, item], lambda: dict(pairs())),
                (OrderedDict[key, item], lambda: OrderedDict(pairs())),
            ]
        )

    def _union(self, depth):
        (one, make), (other, make_other) = self._type(depth), self._type(depth)
        return one | other | None, lambda: self.random.choice([make, make_other, lambda: None])()

    def _fields(self, depth):
        return {
            name: self._type(depth) for name in self.random.sample(["zed", "dry_run", "a", "order_id"], 3)
        }

    def _model(self, depth):
        fields = self._fields(depth) | (
            {"link": self._one_of(IN_MODELS)} if self.random.random() < 0.2 else {}
        )
        aliases = {name: self.random.choice([name, f"{name}Alias"]) for name in fields}
        optional = self.random.choice(list(fields))
        declared = {
            name: (kind, pydantic.Field(make() if name == optional else ..., alias=aliases[name]))
            for name, (kind, make) in fields.items()
        }
        declared["id"] = (uuid.UUID, pydantic.Field(default_factory=uuid.uuid4))
        config = {option: self.random.random() < 0.3 for option in ("frozen", "serialize_by_alias")}
        config |= {
            "extra": self.random.choice(["ignore", "forbid", "allow"]),
            "arbitrary_types_allowed": True,
        }
        model = pydantic.create_model(self._name(), __config__=config, **declared)

        def make_model():
            given = [name for name in fields if name != optional or self.random.random() < 0.5]
            extra = {"more": (1, 2)} if config["extra"] == "allow" else {}
            return model(**{aliases[name]: fields[name][1]() for name in given}, **extra)

        return model, make_model

    def _dataclass(self, depth):
        fields, options = (
            self._fields(depth),
            {name: self.random.random() < 0.5 for name in ("frozen", "slots")},
        )
        made = dataclasses.make_dataclass(
            self._name(), [(name, kind) for name, (kind, _) in fields.items()], **options
        )
        return made, lambda: made(*(make() for _, make in fields.values()))

    def _struct(self, depth):
        fields, options = (
            self._fields(depth),
            {name: self.random.random() < 0.5 for name in ("tag", "omit_defaults")},
        )
        declared = [*((name, kind) for name, (kind, _) in fields.items()), ("note", str, "none")]
        made = msgspec.defstruct(
            self._name(), declared, rename=self.random.choice([None, "camel"]), **options
        )
        return made, lambda: made(*(make() for _, make in fields.values()))

    def _name(self):
        return f"Generated{next(self._numbers)}"


def described(value):
    """Equal only for values that no program could tell apart."""
    if isinstance(value, pydantic.BaseModel):
        return type(value), sorted(value.model_fields_set), described(dict(sorted(dict(value).items())))
    if dataclasses.is_dataclass(value):
        return type(value), [described(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, msgspec.Struct):
        return type(value), described(msgspec.structs.astuple(value))
    if isinstance(value, dict):
        return type(value), [described(pair) for pair in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if isinstance(value, list | tuple | deque):
        return type(value), [*map(described, value)]
    return repr(value)
