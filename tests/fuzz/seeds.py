"""The inputs that each fuzzer starts from: valid ones, made from the tests' own fixtures."""

import io
import json
import shutil
import struct
from collections.abc import Callable, Iterator
from typing import Any

from PIL import Image

import schemas
from api_tools import CHAT, multipart
from cluster import BUILD, FIXTURES, data_url
from decision_tools import CUA, d3_cases, write_backbone, write_d3
from scripted import random_model, spell

Seeds = Iterator[bytes]
SEEDS: dict[str, Callable[[], Seeds]] = {}


def fuzzer(seeds: Callable[[], Seeds]) -> Callable[[], Seeds]:
    SEEDS[seeds.__name__.removesuffix("_seeds")] = seeds
    return seeds


def dumps(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def exif(orientation: int) -> Any:
    tags = Image.Exif()
    tags[0x112] = orientation
    return tags


def picture_file(kind: str = "PNG", mode: str = "RGB", **options: object) -> bytes:
    file = io.BytesIO()
    Image.linear_gradient("L").resize((11, 7)).convert(mode).save(file, kind, **options)
    return file.getvalue()


@fuzzer
def picture_seeds() -> Seeds:
    yield exif(6).tobytes().removeprefix(b"Exif\0\0")
    yield b"II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 8, 0)
    for kind in ("PNG", "JPEG", "WEBP"):
        yield picture_file(kind, exif=exif(5))
    for mode in ("1", "P", "LA", "RGBA", "I;16"):
        yield picture_file("PNG", mode)
    yield picture_file("JPEG", "CMYK", progressive=True)
    yield picture_file("WEBP", "RGBA", lossless=True)
    yield picture_file("GIF", "P", transparency=3)
    for kind in ("PNG", "GIF", "WEBP", "MPO"):
        yield picture_file(kind, save_all=True, append_images=[Image.new("RGB", (11, 7))])


@fuzzer
def json_seeds() -> Seeds:
    long = "a" * 1024
    yield b"\xef\xbb\xbf" + dumps({"a": [1, -2.5e3, None, {"b": '\\"\0é😀'}], "c": True})
    yield dumps({"url": long, "list": [long + "\\", "\u00000"]})
    yield dumps({"url": [long], long: 1})


@fuzzer
def form_seeds() -> Seeds:
    body, headers = multipart(("text", "hi"), ("files", b"\x89PNG\r\n"), ("empty", ""))
    yield f"{headers['Content-Type']}\n".encode() + body
    yield b'multipart/form-data; charset=x; boundary="cut"\n' + body
    yield b"application/x-www-form-urlencoded\ntext=a+b%20c&streaming=false&%zz=%"


def tensors(**named: tuple[str, list[int], bytes]) -> tuple[bytes, bytes]:
    """A safetensors header, and the bytes after it."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    data = b""
    for name, (kind, shape, values) in named.items():
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
        data += values
    return dumps(header), data


@fuzzer
def safetensors_seeds() -> Seeds:
    header, data = tensors(
        a=("F32", [2, 2], bytes(16)),
        b=("BF16", [], bytes(2)),
        c=("I64", [0, 3], b""),
        d=("F8_E4M3", [1, 2, 1], bytes(2)),
    )
    yield header + b"\0" + data
    yield struct.pack("<Q", len(header)) + header + data


@fuzzer
def tokenizer_seeds() -> Seeds:
    text = "Ab  1234567 isn't\r\n\té😀 <s>中<|IMG_PATCH|>".encode()
    yield b"\0" + text
    for path in sorted(FIXTURES.glob("text/*/tokenizer.json")):
        yield dumps(json.loads(path.read_text())) + b"\0" + text


@fuzzer
def template_seeds() -> Seeds:
    fixture = json.loads((FIXTURES / "text" / "templates.json").read_text())
    for case in fixture["cases"]:
        yield case["template"].encode() + b"\0" + dumps(fixture["variables"])
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]
    for path in sorted(FIXTURES.glob("*/chat_template.jinja")):
        yield path.read_bytes() + b"\0" + dumps({"messages": messages})


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def pack(fields: dict[int, Any]) -> bytes:
    """A Protocol Buffers message, from tessera.proto's field numbers. A list repeats a field."""
    packed = b""
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, float):
                packed += varint(number << 3 | 5) + struct.pack("<f", value)
            elif isinstance(value, int):
                packed += varint(number << 3) + varint(value)
            else:
                inner = pack(value) if isinstance(value, dict) else value
                packed += varint(number << 3 | 2) + varint(len(inner)) + inner
    return packed


def exchange(*messages: dict[int, Any]) -> bytes:
    return b"\xfe".join(map(pack, messages))


def released_messages() -> bytes:
    lines = (FIXTURES / "protocol" / "0.1.0.txt").read_text().splitlines()
    return b"\xfe".join(map(bytes.fromhex, lines[1::2]))


@fuzzer
def worker_wire_seeds() -> Seeds:
    key, other = {1: 1, 2: 1}, {1: 2, 2: 1}
    sampling = {1: 1.0, 2: 5, 3: 1.0, 5: 1.0, 9: [3], 10: [2.0]}
    text = {1: key, 3: bytes(range(35)), 4: 35, 6: sampling, 7: 20, 8: 2, 9: [7], 10: 1, 11: 2}
    span = {1: 1, 2: 3, 3: bytes(32)}
    looking = text | {1: other, 5: span, 13: bytes(105), 14: b"salt", 15: [16, 33]}
    first_row = {1: other, 5: bytes(8)}
    last_rows = {1: other, 3: 1, 4: 1, 5: bytes(8)}
    yield released_messages()
    yield exchange({20: text}, {22: {1: key, 2: 1}}, {20: text | {1: other}}, {21: {1: key}})
    yield exchange({20: looking}, {24: first_row}, {20: text}, {24: last_rows})


@fuzzer
def schema_seeds() -> Seeds:
    for seed in range(30):
        yield dumps({"guided_json": schemas.sample(seed)[0]})
        yield dumps({"parameters": schemas.sample(seed, arguments=True)[0]})
    for pattern in [*schemas.PATTERNS, r"\p{Lu}\u{1F600}\ud83d\ude00(?P<n>\x41|\W){2,}?\Z"]:
        yield dumps({"structured_outputs": {"regex": pattern}})
    yield dumps({"structured_outputs": {"choice": ["a", "ab", "é"]}})
    named = {"name": "x", "schema": schemas.Shelter.model_json_schema()}
    yield dumps({"response_format": {"type": "json_schema", "json_schema": named}})


@fuzzer
def grammar_seeds() -> Seeds:
    """As lib/grammar/grammar.h and vocabulary.h lay them out."""
    states = [(0, 1, 0), (1, 2, 0), (3, 3, 1), (6, 1, 0)]
    call, stop, other = (
        (4, 0, 0, 0, 1, 2, 2, 9),
        (1, 0, 0, 0, 1, 256, 0, 0),
        (2, 0, 0, 0, 0, 0, 0, 0),
    )
    letter, skip, back = (0, 1, 97, 122, 2, 0, 0, 0), (3, 1, 0, 0, 3, 0, 0, 0), (5, *[0] * 7)
    edges = [call, stop, other, letter, skip, back, back]
    packed = [struct.pack("<3I", *words) for words in [(1, len(states), len(edges)), *states]]
    yield b"".join(packed + [struct.pack("<4B4I", *edge) for edge in edges])
    tokens = [b" a", b"a", b"a", b"ab", "é".encode()]
    yield b"".join(struct.pack("<IB", i, len(token)) + token for i, token in enumerate(tokens))


@fuzzer
def router_wire_seeds() -> Seeds:
    key, load = {1: 1, 2: 1}, {1: 1, 3: 2, 5: 9, 6: 100, 10: 6}
    want = {23: {1: key, 2: [0, 1]}}
    tiles = [{11: {1: 1, 2: tile, 4: bytes(16)}} for tile in (0, 1)]
    outputs = [{1: key, 2: 1, 3: index, 4: 7, 6: [7], 7: [-1.0], 12: 1} for index in range(3)]
    ending = {25: {1: {1: key, 8: 1}, 2: load}}
    yield released_messages()
    yield exchange(want, *tiles, {25: {1: outputs, 2: load}}, {26: {1: bytes(8)}}, ending)
    yield exchange(
        want, {12: {1: 1, 3: 1}}, {25: {1: {1: key, 8: 3}, 2: load}}, {2: {1: 1}}, {6: {}}
    )


@fuzzer
def pyjson_seeds() -> Seeds:
    text = (
        '{"b": [1e-5, -0, 123456789012345678901, 1e999, true], "a": {"\\ud83d\\ude00é\\n": null}}'
    )
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        yield text.encode(encoding)
    yield text.replace("1e999", "2.5e16").encode()


def write_models() -> None:
    """Those that request_fuzz.c opens."""
    folder = BUILD / "fuzz" / "models"
    shutil.rmtree(folder, ignore_errors=True)
    for style in ("tags", "actions"):
        random_model(folder, style)
    write_d3(folder / "d3")
    write_backbone(folder / "cua")
    (folder / "screen").symlink_to("cua")
    (folder / "minicpm").symlink_to(FIXTURES / "tiny-minicpm-4.7")
    (folder / "smolvlm").symlink_to(FIXTURES / "tiny-smolvlm")


def posting(model: str, path: str, body: object, answer: str = "I see") -> bytes:
    return f"{model} {path} json\n".encode() + dumps(body) + b"\0" + answer.encode()


def tool_requests(style: str) -> Seeds:
    properties = {"city": {"type": "string"}, "days": {"anyOf": [{"type": "integer"}, {}]}}
    tool = {"name": "rain", "parameters": {"type": "object", "properties": properties}}
    call = {"id": "1", "type": "function", "function": {"name": "rain", "arguments": '{"a":1}'}}
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "reasoning": "Ask", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "No"}]},
    ]
    body = {"messages": messages, "tools": [{"type": "function", "function": tool}]}
    answer = spell(style, "Hm é", "So", [("rain", {"city": 'O"slo', "days": [1, {"a": None}]})])
    for fields in (
        {"stream": True, "n": 2, "stream_options": {"include_usage": True}},
        {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "low"},
        {"tool_choice": "none", "include_reasoning": False},
        {"chat_template_kwargs": {"enable_thinking": False}, "continue_final_message": True},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": properties["days"]}}},
    ):
        yield posting(style, CHAT, body | fields, answer)


def embeds_request() -> bytes:
    header, data = tensors(
        input_ids=("I32", [2], struct.pack("<2i", 70, 71)), position_ids=("I32", [3, 2], bytes(24))
    )
    file = struct.pack("<Q", len(header)) + header + data
    body, headers = multipart(("embeds", file), ("model_kwargs", "{}"))
    return f"minicpm /generate {headers['Content-Type']}\n".encode() + body


@fuzzer
def request_seeds() -> Seeds:
    write_models()
    url = data_url(picture_file())
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "image", "image": url.replace("+", "%2B"), "max_pixels": 9000, "max_tiles": 2},
        {"type": "text", "text": "What?"},
    ]
    looking = {"messages": [{"role": "user", "content": parts}], "mm_processor_kwargs": {}}
    settings = {"stop": ["ee", "é"], "logit_bias": {"7": 1}, "max_tokens": 9, "min_tokens": 1}
    settings |= {"stop_token_ids": [3], "seed": 1, "top_p": 0.5, "cache_salt": "s", "priority": 1}
    for model in ("tags", "minicpm", "smolvlm"):
        yield posting(model, CHAT, looking | settings | {"logprobs": True, "top_logprobs": 2})
        wide = data_url((FIXTURES / "parity" / "small.png").read_bytes())
        content = [{"type": "image"}, {"type": "image", "url": url}]
        yield posting(
            model, CHAT, {"messages": [{"role": "user", "content": content}], "images": [wide]}
        )
    # Reading only notes a URL. It is call.c that fetches.
    yield posting("tags", "/tokenize", {"prompt": "", "images": ["https://pictures.invalid/a"]})
    yield from tool_requests("tags")
    yield from tool_requests("actions")
    yield posting("tags", "/v1/completions", {"prompt": [1, 70], "logprobs": 1, "stream": True})
    yield posting("tags", "/tokenize", {"prompt": "<|IMG_PATCH|>", "images": [url]})
    yield posting("tags", "/detokenize", {"tokens": [70, 200]})
    yield posting("minicpm", "/encode", looking)
    generate = {"text": "a", "images": [url], "input_modalities": "text,image"}
    yield posting("tags", "/generate", generate | {"model_kwargs": settings})
    yield embeds_request()
    yield b"tags /generate application/x-www-form-urlencoded\ntext=a%20b&streaming=no"
    decision = d3_cases()["three types"]
    yield posting("d3", "/v1/systemone", decision | {"state": [1.5, None], "images": [url]})
    questions = {"q": {"type": "choice", "instructions": "Go", "criteria": {"a": "A", "b": None}}}
    for model, state in (("cua", "a button"), ("screen", {"image": url})):
        yield posting(
            model, "/v1/decisions", {"model": CUA, "state": state, "questions": questions}
        )
