"""The decision API's JSON against the interpreter's own, on seeded bodies, sound and broken."""

import base64
import json
import random
import struct
import subprocess
import sys

import pytest

from cluster import BUILD, PATIENCE

TOOL = BUILD / "tests" / "tools" / "text" / "loads"
pytestmark = pytest.mark.skipif(not TOOL.exists(), reason="needs the test tools of a build")

NUMBERS = """0 -0 -0.0 0e0 1.0 1E2 1e+2 0.0001 0.00009999 1e15 1e16 9999999999999998.0 1e22 1e23
    5e-324 2.2250738585072014e-308 1.7976931348623157e308 1e999 -1e999 1e-999 0.30000000000000004
    999999999999999999 9223372036854775807 9223372036854775808 -9223372036854775809"""
ESCAPES = r"\" \\ \/ \b \f \n \r \t \u0000 \u001F \u0061 \u00E9 \ud83d\ude00 \uffff"
PIECES = [*"ab '/é日😀\x7f\x85\xa0\xad\u2028\ufeff\ue000", *ESCAPES.split()]
DAMAGE = [b"", *(bytes([c]) for c in b'{}[],:"\\ \n\t\0-+.eE01u\xff\xc3\xe6\x80\xf0')]
DAMAGE += [b"NaN", b"Infinity", b"-Infinity", b"\\u12", b"\\ud800", b"nul", b"\xef\xbb\xbf"]
ENCODINGS = ["utf-8-sig", *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be"))]


def number(rng):
    roll = rng.random()
    if roll < 0.3:
        return rng.choice(NUMBERS.split())
    if roll < 0.45:
        return str(rng.randint(-1, 1) * rng.getrandbits(rng.choice([8, 63, 64, 200])))
    if roll < 0.6:
        return f"{rng.randrange(10 ** rng.randint(1, 20))}e{rng.randint(-30, 10)}"
    if roll < 0.7:
        return repr(2.0 ** rng.randint(-1074, 1023))
    return f"{struct.unpack('<d', struct.pack('<Q', rng.randrange(0x7FF << 52)))[0]:.20e}"


def text(rng, most):
    return '"' + "".join(rng.choices(PIECES, k=rng.randint(0, most))) + '"'


def value(rng, depth):
    def spaced(token):
        return rng.choice(["", "", " ", "\r\n\t"]) + token + rng.choice(["", "", " "])

    roll, count = rng.random() - (0.6 if depth == 0 else 0), rng.randint(0, 7)
    if roll < 0.12 and depth < 4:
        pairs = (f"{spaced(text(rng, 1))}:{spaced(value(rng, depth + 1))}" for _ in range(count))
        return "{" + spaced(",".join(pairs)) + "}"
    if roll < 0.25 and depth < 4:
        return "[" + spaced(",".join(spaced(value(rng, depth + 1)) for _ in range(count))) + "]"
    if roll < 0.7:
        return number(rng)
    return text(rng, 60) if roll < 0.9 else rng.choice(["true", "false", "null"])


def damaged(rng, body):
    at = rng.randint(0, len(body))
    if rng.random() < 0.2:
        return body[:at]
    return body[:at] + rng.choice(DAMAGE) + body[at + rng.randint(0, 1) :]


def refuse(name):
    raise ValueError(f"{name} is not valid JSON")


def python_says(body):
    try:
        v = json.loads(body, parse_constant=refuse)
    except ValueError as error:
        return {"error": str(error)}
    tight = {"ensure_ascii": False, "separators": (",", ":")}
    return {
        "spaced": json.dumps(v, ensure_ascii=False),
        "compact": json.dumps(v, **tight),
        "canonical": json.dumps(v, sort_keys=True, **tight),
        "repr": repr(v),
    }


def we_say(bodies):
    lines = "".join(json.dumps({"body": base64.b64encode(b).decode()}) + "\n" for b in bodies)
    done = subprocess.run([TOOL], input=lines, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def has_lone_surrogate(body):
    """Python reads them, even into a value that a repeated key then replaces."""
    kept = json.dumps(json.loads(body, object_pairs_hook=list), ensure_ascii=False)
    return any("\ud800" <= c <= "\udfff" for c in kept)


def test_1000_sound_bodies_are_read_and_shown_as_python_does():
    rng = random.Random(8)
    encodings = [rng.choice(ENCODINGS) if i % 4 == 0 else "utf-8" for i in range(1000)]
    bodies = [value(rng, 0).encode(encoding) for encoding in encodings]
    for body, ours in zip(bodies, we_say(bodies), strict=True):
        assert "error" not in ours and ours == python_says(body), body


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="3.13 words a trailing comma otherwise")
def test_broken_bodies_get_pythons_words():
    rng = random.Random(9)
    bodies = [damaged(rng, value(rng, rng.choice([0, 3])).encode()) for _ in range(3000)]
    bodies += [b"", b" ", b"1" * 4300, b"-" + b"1" * 4301, b"1" * 4301 + b".0", b'"\\u0041']
    bodies += ["[1]".encode("utf-16")[:-1], "[1]".encode("utf-32-be") + b"\0\x11\0\0"]
    kinds = set()
    for body, ours in zip(bodies, we_say(bodies), strict=True):
        theirs = python_says(body)
        if "error" not in theirs and has_lone_surrogate(body):
            assert "surrogate" in ours["error"], body
        else:
            assert ours == theirs, body
        kinds.add(ours.get("error", "")[:20])
    assert len(kinds) >= 15


def test_an_object_of_200000_keys_keeps_its_order_and_its_last_values():
    pairs = (f'"key {i * 7919 % 200_000}": {i}' for i in range(250_000))
    body = ("{" + ",".join(pairs) + "}").encode()
    (ours,), theirs = we_say([body]), python_says(body)
    assert ours["spaced"] == theirs["spaced"] and ours["canonical"] == theirs["canonical"]
    assert ours["repr"].endswith("...") and theirs["repr"].startswith(ours["repr"][:-3])
