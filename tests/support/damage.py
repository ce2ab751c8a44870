"""Seeded ways to spoil a message. RESCIND_TEST_SEED tries others."""

import json
import os
import random

SEED = int(os.environ.get("RESCIND_TEST_SEED", "1"))

# As JSON text, since Python could not write some of them.
ODD = [
    *(b"null", b"true", b"0", b"-1", b"1.5", b"1e308", b"-1e308", b"1e999", b"NaN", b"9" * 19, b"9" * 400),
    *(b'""', b'" "', b'"\\u0000"', b'"\\ud800"', b'"\xff"', b'"a/../b"', b'"*.>"', b'"\\r\\nPUB x 0"'),
    *(b'"0001-01-01T00:00:00+23:59"', b'"9999-12-31T23:59:59-23:59"', b'"2030-01-01T00:00:00"'),
    *(b"[]", b"{}", b"[null]", b'[""]', b"[[]]", b'{"":{}}', b'"' + b"x" * 300_000 + b'"'),
    b"[" + b"0," * 50_000 + b"0]",
    *(b"[" * depth + b"]" * depth for depth in (70, 900, 100_000)),
    *(b'{"a":' * depth + b"0" + b"}" * depth for depth in (70, 900, 50_000)),
]
_HOLE = "\0hole"


def dice(name):
    return random.Random(f"{SEED} {name}")


def torn(rng, data):
    """Cut, overwritten, repeated or replaced, with no regard for its format."""
    at, noise = rng.randrange(len(data)), rng.randbytes(rng.randint(1, 8))
    head, tail = data[:at], data[at:]
    return rng.choice(
        [head, head + noise + tail[len(noise) :], head + rng.choice(ODD) + tail, data * 2, noise]
    )


def warped(rng, value, odd=ODD):
    """JSON in which one part, at any depth, is something else."""
    top = [json.loads(json.dumps(value))]
    holder, key = rng.choice(list(_places(top)))
    holder[key] = _HOLE
    return json.dumps(top[0]).encode().replace(json.dumps(_HOLE).encode(), rng.choice(odd))


def spoilt(name, data, count):
    """So many of either kind, from a JSON message."""
    rng, value = dice(name), json.loads(data)
    return [torn(rng, data) if n % 4 == 0 else warped(rng, value) for n in range(count)]


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
