"""JSON schemas for the tests of structured output: seeded ones, and what Pydantic emits."""

import datetime
import decimal
import enum
import ipaddress
import random
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
from pydantic import BaseModel, Field

Schema = dict[str, Any]
Sample = tuple[Any, Any]  # a schema, and a value that it allows

PATTERNS = {
    r"^[A-Z]{2}-\d{3,5}$": "AB-1234",
    r"^(ab)+$": "abab",
    r"^\w+( \w+)*$": "a_1 b",
    r"^[^\s\d]+$": "é中",
    r"\d": "a1b",
    r"^https?://": "http://x",
    r"^#([0-9a-f]{3}|[0-9a-f]{6})$": "#0af",
    r'^["\\\n\x01/]{2,4}$': '"\\\n\x01',
    r"^(?=.*\d)(?!.*--)[a-c\d-]{3,8}$": "a-1",
    r"^[а-я😀-😏]{1,3}\.?$": "я😀",
    r"^.{2,6}$": "a\tb",
}
FORMATS = {
    "date": "2024-02-29",
    "time": "23:59:59.25+01:30",
    "date-time": "1999-12-31T00:00:00Z",
    "duration": "P1Y2M3DT4H",
    "email": "a.b+c@my-host.example",
    "hostname": "my-host.example",
    "ipv4": "192.0.2.255",
    "ipv6": "2001:db8::1",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "uri": "https://a.example:8080/b?c=%20#d",
    "json-pointer": "/a~1b/0",
}
NAMES = ["a", "ab", "id", "name", "two words", 'q"uote', "naïve", "名前", "type", "$ref", "x/y"]
LITERALS = [None, True, 0, -7, 0.1, 1e22, "", "1", "null", "a b", 'é"\n', [1, "x"], {"k": [None]}]


def validator(schema: Any) -> jsonschema.Draft202012Validator:
    judge = jsonschema.Draft202012Validator
    return judge(schema, format_checker=judge.FORMAT_CHECKER)


class Maker:
    """Makes a schema together with one of its values, so that none is unsatisfiable."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.definitions: Schema = {}

    def some(self, **keywords: object) -> Schema:
        return {key: value for key, value in keywords.items() if self.random.random() < 0.5}

    def around(self, count: int, noun: str) -> Schema:
        least, most = max(0, count - self.random.randrange(3)), count + self.random.randrange(3)
        return self.some(**{f"min{noun}": least, f"max{noun}": most})

    def string(self, depth: int) -> Sample:
        pattern, format_ = (self.random.choice(list(table)) for table in (PATTERNS, FORMATS))
        schema, value = self.random.choice(
            [
                ({}, self.random.choice(["", "hello", 'a"\\\né😀'])),
                ({"pattern": pattern}, PATTERNS[pattern]),
                ({"format": format_}, FORMATS[format_]),
            ]
        )
        return {"type": "string"} | schema | self.around(len(value), "Length"), value

    def number(self, depth: int) -> Sample:
        whole = self.random.random() < 0.5
        step = self.random.choice([1, 3, 10, 25] if whole else [0.5, 0.25, 2])
        value = step * self.random.randint(-(10 ** self.random.randrange(5)), 999)
        below, above = (self.random.choice([0.1, 1, 2.75, 1000, 1e-3]) for _ in range(2))
        schema = self.random.choice([{"minimum": value}, {"exclusiveMinimum": value - below}, {}])
        schema |= self.random.choice([{"maximum": value}, {"exclusiveMaximum": value + above}, {}])
        kind = "integer" if whole else "number"
        return {"type": kind} | schema | self.some(multipleOf=step), value

    def literal(self, depth: int) -> Sample:
        values = self.random.sample(LITERALS, self.random.randint(1, 4))
        return self.random.choice(
            [
                ({"enum": values}, values[0]),
                ({"const": values[0]}, values[0]),
                ({"type": "string", "enum": [*values, "ok"], "minLength": 2}, "ok"),
                ({"type": ["boolean", "null"]}, False),
                ({"description": "anything"}, values[0]),
            ]
        )

    def array(self, depth: int) -> Sample:
        first = [self.any(depth) for _ in range(self.random.choice([0, 0, 1, 2]))]
        item, value = self.any(depth)
        values = [v for _, v in first] + [value] * self.random.randrange(3)
        schema = {"type": "array", "items": item} | self.around(len(values), "Items")
        return schema | ({"prefixItems": [s for s, _ in first]} if first else {}), values

    def record(self, depth: int) -> Sample:
        names = self.random.sample(NAMES, self.random.randint(1, 4))
        samples = {name: self.any(depth) for name in names}
        present = [name for name in names if self.random.random() < 0.8]
        schema = {"type": "object", "properties": {name: samples[name][0] for name in names}}
        schema["required"] = [name for name in present if self.random.random() < 0.7]
        others = self.random.choice([False, False, True, {"type": "integer"}])
        return schema | self.some(additionalProperties=others), {n: samples[n][1] for n in present}

    def mapping(self, depth: int) -> Sample:
        item, value = self.any(depth)
        names = self.random.choice(
            [{"pattern": "^[a-k]+$"}, {"enum": ["k", "v"]}, {"maxLength": 2}]
        )
        limits = self.some(propertyNames=names, minProperties=1, maxProperties=2)
        return {"type": "object", "additionalProperties": item} | limits, {"k": value}

    def union(self, depth: int) -> Sample:
        samples = [self.any(depth) for _ in range(self.random.randint(2, 3))]
        return {"anyOf": [schema for schema, _ in samples]}, self.random.choice(samples)[1]

    def tagged(self, depth: int) -> Sample:
        samples = [self.any(depth) for _ in range(2)]
        branches = [
            {"type": "object", "properties": {"body": schema, "tag": {"const": tag}}}
            for tag, (schema, _) in enumerate(samples)
        ]
        return {"oneOf": [*branches, {"type": "null"}]}, {"body": samples[1][1], "tag": 1}

    def reference(self, depth: int) -> Sample:
        item, value = self.any(depth)
        name = f"tree{len(self.definitions)}"
        tree = {"$ref": f"#/$defs/{name}"}
        properties = {"value": item, "next": {"anyOf": [tree, {"type": "null"}]}}
        self.definitions[name] = {"type": "object", "properties": properties}
        schema = self.random.choice([tree, {"allOf": [tree, {"required": ["value"]}]}])
        return schema, {"value": value, "next": {"next": None}}

    def any(self, depth: int) -> Sample:
        makers: list[Callable[[int], Sample]] = [self.string, self.number, self.literal]
        if depth > 0:
            makers += [self.array, self.record, self.mapping, self.union, self.tagged]
            makers += [self.reference]
        return self.random.choice(makers)(depth - 1)


def sample(seed: int, arguments: bool = False) -> Sample:
    """With `arguments` it is an object, as a tool's parameters are."""
    maker = Maker(seed)
    schema, value = maker.record(1) if arguments else maker.any(2)
    return schema | ({"$defs": maker.definitions} if maker.definitions else {}), value


class Colour(enum.Enum):
    RED = "red"
    DARK_RED = "red, dark"


class Address(BaseModel):
    street: str = Field(min_length=1, max_length=12, description="With its number")
    postcode: str = Field(pattern=r"^\d{5}(-\d{4})?$")
    floor: int | None = Field(None, ge=-2, lt=100)


class Person(BaseModel):
    name: str
    age: pydantic.NonNegativeInt
    colour: Colour = Colour.RED
    homes: list[Address] = Field(min_length=1, max_length=2)


class Tree(BaseModel):
    weight: float = Field(gt=0, lt=1)
    children: list["Tree"] = Field([], max_length=2)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "wolf"]
    barks: bool


class Shelter(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=1)
    keeper: Cat | Dog | None


class Event(BaseModel):
    id: uuid.UUID
    key: pydantic.UUID4
    day: datetime.date
    at: datetime.datetime
    bell: datetime.time
    lasts: datetime.timedelta
    host: ipaddress.IPv4Address | ipaddress.IPv6Address


class Invoice(BaseModel):
    total: decimal.Decimal
    count: int = Field(multiple_of=12, gt=0)
    corner: tuple[int, float, Literal[1, "one"]]
    prices: dict[str, pydantic.PositiveFloat]
    by_colour: dict[Colour, bool]
    extra: Any = None


MODELS: list[type[BaseModel]] = [Address, Person, Tree, Shelter, Event, Invoice]
