"""The template engine against transformers: real templates, and the language case by case."""

import json
import random
import struct

import jinja2
import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from cluster import FIXTURES, drive
from text_sources import CHECKPOINTS, awkward_text, cached_file, reference_files

SPELLINGS = ["<think>", "</think>", "<tool_response>", "</tool_response>", "<|im_end|>", "{{ x }}"]


def check(cases):
    """Compares (template, variables) pairs, and returns how many rendered without an error."""
    replies = drive("text/render", [{"template": source, "variables": v} for source, v in cases])
    rendered = 0
    for (source, variables), reply in zip(cases, replies, strict=True):
        try:
            expected = _compile_jinja_template(source).render(**variables)
        except Exception as error:
            assert "error" in reply, (source[:300], variables, error)
            if type(error) is jinja2.TemplateError:  # from raise_exception
                assert reply["error"] == str(error)
        else:
            assert reply == {"text": expected}, (source[:300], variables)
            rendered += 1
    return rendered


def text(rng):
    return awkward_text(rng, SPELLINGS, 6)


def any_json(rng, depth=2):
    roll = rng.random()
    if depth and roll < 0.25:
        return {text(rng).replace("\0", ""): any_json(rng, depth - 1) for _ in range(3)}
    if depth and roll < 0.4:
        return [any_json(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    real = rng.uniform(-1, 1) * 10 ** rng.randint(-8, 20)
    return rng.choice([text(rng), text(rng), rng.randint(-99, 99), real, 2.0, True, None, {}])


def content(rng, picture_share=0.3):
    def part():
        roll = rng.random()
        if roll < picture_share:
            return {"type": "image"}
        if roll > 0.96:
            return {"type": rng.choice(["video", "thinking", "document"]), "thinking": "hm"}
        return {"type": "text", "text": text(rng)}

    roll = rng.random()
    if roll < 0.04:
        return rng.choice([None, [], 7, {"a": 1}, "<tool_response>a</tool_response>"])
    return text(rng) if roll < 0.6 else [part() for _ in range(rng.randint(1, 3))]


def assistant_turns(rng):
    message = {"role": "assistant", "content": content(rng, 0)}
    roll = rng.random()
    if roll < 0.3:
        message[rng.choice(["reasoning_content", "reasoning", "thinking", "tool_plan"])] = text(rng)
    elif roll < 0.5:
        message["content"] = f"<think>\n{text(rng)}\n</think>\n\n{text(rng)}"
    if rng.random() < 0.6:
        return [message]
    ids = [f"call_{rng.randrange(10**6)}" for _ in range(rng.randint(1, 3))]
    message["tool_calls"] = [
        {
            "id": call,
            "type": "function",
            "function": {"name": "look", "arguments": {"a": any_json(rng), "b": any_json(rng)}},
        }
        for call in ids
    ]
    return [message, *({"role": "tool", "tool_call_id": i, "content": content(rng)} for i in ids)]


def conversation(rng):
    messages = [{"role": "system", "content": content(rng, 0.05)}] if rng.random() < 0.4 else []
    for _ in range(rng.randint(0, 3)):
        messages += [{"role": "user", "content": content(rng)}, *assistant_turns(rng)]
    if rng.random() < 0.9:
        role = rng.choice(["user"] * 12 + ["system", "developer", "User"])
        messages.append({"role": role, "content": content(rng)})
    schema = {"type": "object", "properties": {"a": any_json(rng)}, "required": ["a"]}
    function = {"name": "look", "description": text(rng), "parameters": schema}
    tool = {"type": "function", "function": function}
    variables = {
        "messages": messages,
        "tools": rng.choice([None, None, [], [tool], [tool, tool]]),
        "documents": rng.choice(
            [None, None, [{"title": "t", "text": text(rng)}, {"data": schema}]]
        ),
        "add_generation_prompt": rng.random() < 0.8,
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    kwargs = {
        "enable_thinking": [True, False, None],
        "add_vision_id": [True],
        "reasoning": [True, False],
        "reasoning_effort": ["none", "High"],
        "grounding": ["enabled", "disabled"],
        "skip_thinking": [True],
        "regen_tool_call_ids": [False],
        "developer_instruction": ["", "Be brief."],
        "platform_instruction_override": ["Be kind."],
        "response_format": [{"type": "json_object"}, {"type": "json_schema", "schema": schema}],
    }
    return variables | {k: rng.choice(v) for k, v in kwargs.items() if rng.random() < 0.2}


@pytest.mark.parametrize("origin", [*CHECKPOINTS, *reference_files("*.jinja")], ids=str)
def test_real_template(origin):
    if origin in CHECKPOINTS:
        config = cached_file(origin, "tokenizer_config.json")
        source = json.loads(config.read_text())["chat_template"]
    else:
        source = origin.read_text()
    rng = random.Random(1)
    assert check([(source, conversation(rng)) for _ in range(1000)]) >= 100


def test_the_unit_tests_expect_what_transformers_gives():
    stored = json.loads((FIXTURES / "text" / "templates.json").read_text())
    for case in stored["cases"]:
        try:
            expected = _compile_jinja_template(case["template"]).render(**stored["variables"])
        except Exception:
            expected = None
        assert case["text"] == expected, case["template"]


def test_white_space_control():
    rng = random.Random(2)

    def gap():
        return "".join(rng.choices([" ", "\t", "\n", "\r\n", "a", "\xa0"], k=rng.randint(0, 3)))

    def tag(inside, marks="%%", last="+"):
        before, after = rng.choice(["", "", "-", "+"]), rng.choice(["", "", "-", last])
        return f"{gap()}{{{marks[0]}{before} {inside} {after}{marks[1]}}}{gap()}"

    def source():
        parts = [tag("note", "##"), tag("1", "{}", ""), tag("raw", last="") + tag("endraw")]
        return tag("if true") + "".join(rng.choices(parts, k=2)) + tag("endif")

    assert check([(source(), {}) for _ in range(2000)]) == 2000


def test_floats():
    rng = random.Random(3)
    floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(5000)]
    floats += [round(rng.uniform(0, 10 ** rng.randint(0, 17)), 3) for _ in range(5000)]
    floats += [2.0**power for power in range(-1074, 1024)]
    assert check([("{{ x }} {{ [x]|tojson }}", {"x": x}) for x in floats if x == x]) > 12000
