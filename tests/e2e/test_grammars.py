"""What compiled grammars allow, with no model, against `jsonschema` and `re`."""

import itertools
import json
import random
import re
from decimal import Decimal

import pytest

import schemas
from cluster import FIXTURES, drive

UUID = "0192f0c1-7b3a-%dabc-8def-0123456789ab"


def follow(requests):
    return drive("router/follow", requests, FIXTURES / "tiny-llama")


def allowed(cases, field="guided_json"):
    """For each rule and its texts, those that are allowed."""
    replies = follow([{field: rule, "texts": texts} for rule, texts in cases])
    for (rule, texts), reply in zip(cases, replies, strict=True):
        if "allows no answer" in reply.get("error", ""):
            yield []
            continue
        assert "error" not in reply, rule
        yield [text for text, said in zip(texts, reply["texts"], strict=True) if said["allowed"]]


def test_a_value_is_allowed_in_the_usual_layouts():
    layouts = [{}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}]
    cases = []
    for schema, value in map(schemas.sample, range(500)):
        schemas.validator(schema).validate(value)
        # An array or object of an enum has one spelling.
        listed = '[1, "x"]' in json.dumps(value) or "[null]" in json.dumps(value)
        texts = [
            json.dumps(value, ensure_ascii=False, **how) for how in layouts[: 1 if listed else 4]
        ]
        cases.append((schema, [text.replace("1e+22", "1e22") for text in texts]))
    for (schema, texts), found in zip(cases, allowed(cases), strict=True):
        assert found == texts, schema


def test_strings_are_counted_in_characters_and_are_always_unicode():
    good = ['"é中"', '"😀\\n"', '"\\u00e9\\/"', '"\\uD83D\\ude00a"', '"\\u0000\x7f"']
    bad = ['"é"', '"abc"', '"\\ud83da"', '"\\ude00a"', '"a\n"', '"a\\x"', '"\\ud83d\\ude00"']
    assert list(allowed([({"minLength": 2, "maxLength": 2}, good + bad)])) == [good]


def test_numbers_are_allowed_just_within_their_bounds():
    rng = random.Random(0)
    edges = [0, 1, -1, 9, 10, 99, 100, -100, 101, 0.5, -0.5, 0.05, 0.1, 12.75, -12.75, 1000.001]
    nudges = [Decimal(nudge) for nudge in ("0", "1", "-1", "0.001", "-0.001", "0.25", "-0.5")]
    texts = sorted(
        {f"{(Decimal(str(edge)) + nudge).normalize():f}" for edge in edges for nudge in nudges}
    )
    keywords = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    made = []
    for _ in range(300):
        schema = {key: rng.choice(edges) for key in rng.sample(keywords, rng.randrange(4))}
        schema |= rng.choice([{}, {}, {"multipleOf": rng.choice([0.25, 2.5, 3, 50])}])
        made.append(schema | {"type": rng.choice(["integer", "number"])})
    for schema, found in zip(made, allowed([(schema, texts) for schema in made]), strict=True):
        judge = schemas.validator(schema)
        valid = {Decimal(text) for text in texts if judge.is_valid(json.loads(text))}
        assert set(map(Decimal, found)) == valid, schema


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"exclusiveMaximum": 1}, ["0.9999999999999999"], ["0.99999999999999999", "1.0"]),
        ({"exclusiveMinimum": 0}, ["1e-279", "6.02E+23"], ["0", "0.0e1", "1e-400", "1e400"]),
        ({"minimum": 1e-30, "maximum": 2e-30}, [f"0.{'0' * 29}15"], ["0", f"0.{'0' * 29}21"]),
        ({"minimum": 2**53 + 1}, [str(2**53 + 1)], [str(2**53), f"{2**53 + 1}.0"]),
        ({"minimum": 1e23}, [f"{1e23:.0f}"], [str(int(1e23) - 1)]),
        ({"multipleOf": 0.01}, ["0.07", "-3", "19.9"], ["0.075"]),
        ({"type": "integer"}, [str(2**63 - 1), "0"], [str(2**63), "01", "-", "1.", "+1", "-0"]),
        ({"enum": [1, 2.0, 3, "x"], "type": "integer", "maximum": 2}, ["1", "2.0"], ["3", '"x"']),
        ({"format": "date"}, ['"2000-02-29"'], ['"1900-02-29"', '"2023-04-31"', '"0000-01-01"']),
        ({"format": "uuid7"}, [f'"{UUID % 7}"'], [f'"{UUID % 4}"', '"a"']),
        ({"pattern": "^(ab)+$", "minLength": 3, "maxLength": 5}, ['"abab"'], ['"ab"', '"ababab"']),
        ({"pattern": r"^\p{Lu}\P{L}$"}, ['"Ж1"'], ['"ж1"', '"Жé"']),
        ({"pattern": r"^\D\W\S$"}, ['"中…x"'], ['"٣…x"', '"aéx"', '"a-\u3000"']),
        ({"items": [{"const": 1}], "additionalItems": False}, ["[]", "[1]"], ["[1,1]", "[1,]"]),
        ({"properties": {"a": False, "b": True}}, ['{"b":1}'], ['{"a":1}', '{"c":1}', '{,"b":1}']),
        (
            {"properties": {"a": {"const": 1}}, "additionalProperties": {"const": 2}},
            ['{"a":1,"ab":2}', '{"":2}'],
            ['{"a":2}', '{"a":1,"a":2}', '{"\\u0061":2}'],
        ),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"const": 1}}}, ["1"], ["2"]),
        ({"type": "array"}, ["[\n" + " " * 32 + "]"], ["[\n" + " " * 33 + "]", "[\n\n]", "[  ]"]),
    ],
)
def test_edges(schema, good, bad):
    assert list(allowed([(schema, good + bad)])) == [good]


def random_pattern(rng, depth):
    if depth == 0:
        return rng.choice(
            ["a", "b", "1", ".", "[ab]", "[^a]", r"\d", r"\D", "(?:^)", "(?:$)", "()"]
        )
    one, other = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    count = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])
    forms = [one + other, f"({one}|{other})", f"({one}){count}", f"(?={one}){other}"]
    return rng.choice([*forms, *forms[:3], f"(?!{one}){other}"])


def test_patterns_match_what_pythons_do():
    rng = random.Random(0)
    texts = ["".join(text) for n in range(5) for text in itertools.product("ab1", repeat=n)]
    patterns = [random_pattern(rng, 4) for _ in range(300)]
    whole = allowed([(pattern, texts) for pattern in patterns], "guided_regex")
    anywhere = allowed([({"pattern": p}, [f'"{text}"' for text in texts]) for p in patterns])
    for pattern, matched, found in zip(patterns, whole, anywhere, strict=True):
        assert matched == [text for text in texts if re.fullmatch(pattern, text)], pattern
        assert found == [f'"{text}"' for text in texts if re.search(pattern, text)], pattern


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


REFUSALS = [
    *(
        ({"properties": {"a": {keyword: {}}}}, f"at #/properties/a has the keyword '{keyword}'")
        for keyword in ["not", "if", "contains", "patternProperties", "dependentRequired"]
    ),
    ({"type": "text"}, "'type' to be one of JSON's types"),
    ({"minLength": -1}, "'minLength' to be a whole number"),
    ({"exclusiveMinimum": True}, "'exclusiveMinimum' to be a number"),
    ({"items": {"properties": {"a": 1}}}, "at #/items/properties/a must be a schema"),
    ({"format": "regex"}, "format 'regex'"),
    ({"minProperties": 2}, "'minProperties'"),
    ({"enum": [[1]], "maxItems": 0}, "'enum' or 'const' beside"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "'oneOf' whose branches may overlap"),
    ({"oneOf": [{"const": 1}, {"enum": [1, 2]}]}, "'oneOf' whose branches may overlap"),
    ({"oneOf": [{"type": "object"}, {"required": ["a"]}]}, "'oneOf' whose branches may overlap"),
    ({"$ref": "other.json"}, "$ref 'other.json'"),
    ({"$ref": "#/$defs/a"}, "$ref '#/$defs/a'"),
    ({"anyOf": [{"$ref": "#"}, {}]}, "$ref to itself"),
    ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "allows no answer"),
    ({"type": "array", "items": False, "minItems": 1}, "allows no answer"),
    ({"pattern": "^(ab)+$", "minLength": 3, "maxLength": 3}, "allows no answer"),
    ({"items": {"pattern": r"(a)\1"}}, r"at #/items has a 'pattern' that has \1"),
    ({"pattern": "(?<=a)b"}, "lookbehind"),
    ({"pattern": "(?i)a"}, "flags"),
    ({"pattern": "a**"}, "nothing to repeat"),
    ({"pattern": "[b-a]"}, "malformed range"),
    ({"pattern": "[a"}, "unexpected end"),
    ({"pattern": "a{,3}"}, "a count"),
    ({"pattern": r"\p{Greek}"}, "Unicode property"),
    # Each would take years, or gigabytes.
    ({"pattern": "(" * 5000}, "nested too deeply"),
    ({"pattern": "a.{60}b"}, "too complex"),
    ({"pattern": "((a{1000}){1000}){1000}"}, "too complex"),
    ({"pattern": "^((a?|b*)*c?){100000}$"}, "too many alternatives or optional parts"),
    ({"multipleOf": 99999989}, "too complex"),
    ({"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}]} for i in range(60)]}, "too complex"),
    ({"const": "a" * 1000000}, "too large"),
    (chain(5000), "nested over 100 deep"),
]


def test_refusals_say_where_and_why():
    replies = follow([{"guided_json": schema} for schema, _ in REFUSALS])
    for (_, words), reply in zip(REFUSALS, replies, strict=True):
        assert reply.get("error", "").startswith("guided_json ") and words in reply["error"], words


def test_openais_largest_strict_schema_compiles():
    names = [f"property_number_{i}" for i in range(5000)]
    properties = {name: {"type": ["string", "null"]} for name in names}
    properties[names[0]] = {"enum": [f"one of many {i}" for i in range(1000)]}
    schema = {"type": "object", "properties": properties, "required": names}
    text = json.dumps(dict.fromkeys(names) | {names[0]: "one of many 999"})
    assert list(allowed([(schema, [text, text.replace("4999", "5000")])])) == [[text]]
