"""What the generated calls carry and give back, and a short text that tells any two such values apart."""

import hashlib
from datetime import UTC, datetime
from decimal import Decimal

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
_FILE = ("x" * 1020 + '"é\\\n') * 300

# Those of one kind are easy to mistake for each other.
ARGUMENTS = {
    "plain": ["seat 12A", "seat 12B"],
    "equal numbers": [5, 5.0, "5"],
    "zeros": [0, -0.0, False],
    "huge numbers": [2**53 + 1, 2**64, -(10**40), 1e300],
    "unicode": ["caf\u00e9", "cafe\u0301", "\U0001f600\u202e\u2028"],
    "NUL": ["a\0b", {"\0": "\0"}],
    "key order": [{"b": 1, "a": {"z": 1, "y": 2}}, {"a": {"y": 2, "z": 1}, "b": 1}],
    "empty": ["", [], {}, None, {"": ""}],
    "nested": [[[[[[[{"a": [1, 2.0, None, {"b": []}]}]]]]]], {"1": [True], "01": [1]}],
    "reserved names": [{"$omitted": 1}, {"$exact": None, "$value": 2}, {"op": 1, "self": 2, "key": 3}],
    "large": [_FILE + "a", _FILE + "b"],
}

# Each has the name of its step, so that a result which was replayed from another step shows.
RESULTS = {
    "text": lambda step, value: f"done at {step}",
    "echo": lambda step, value: {"step": step, "got": value, "also": 5.0},
    "nothing": lambda step, value: None,
    "large": lambda step, value: _FILE + step,
    "not JSON": lambda step, value: {
        "step": step,
        "at": datetime(2030, 1, 2, tzinfo=UTC),
        "price": Decimal("1.10"),
        "pair": (1, b"raw"),
        7: {3},
    },
}


def shown(value, room=300):
    """A repr keeps types and order. A long one is cut, so that a difference stays readable."""
    text = ascii(value)
    if len(text) <= room:
        return text
    return f"{text[:room]}... ({len(text)}, {hashlib.sha256(text.encode()).hexdigest()[:12]})"
