"""Reasoning and tools under the published templates in TESSERA_REFERENCE_DATA.

transformers renders a seeded message, a scripted model says that, and the server must give the
message back. Replayed with its results, it must make the prompt that transformers makes.
"""

import json
import random
import re

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from api_tools import CHAT, RED_BLUE
from scripted import END, Scripted, both_ways, summary
from text_sources import awkward_text, reference_files

TYPES = {"s": "string", "i": "integer", "x": "number", "b": "boolean", "a": "array", "o": "object"}
PROPERTIES = {key: {"type": kind} for key, kind in TYPES.items()}
PROPERTIES["n"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
FUNCTION = {"description": "Does é", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": {"name": name} | FUNCTION} for name in ("f", "g.h")]
TEMPLATES = [path for path in reference_files("*.jinja") if "tool_calls" in path.read_text()]


@pytest.fixture(scope="module", params=TEMPLATES, ids=lambda p: f"{p.parent.name}/{p.name}")
def setup(request, tmp_path_factory):
    source = request.param.read_text().replace("<|image_pad|>", "<|IMG_PATCH|>")
    file = tmp_path_factory.mktemp("template") / "chat_template.jinja"
    file.write_text(source)

    def render(messages, **variables):
        given = {"tools": TOOLS, "bos_token": "<BOS_TOKEN>", "add_generation_prompt": True}
        return _compile_jinja_template(source).render(messages=messages, **given | variables)

    with Scripted(
        "tags" if "<function=" in source else "actions", "--chat-template", file
    ) as model:
        yield model, render


def text(rng):
    return "a" + awkward_text(rng, [], 5).replace("\0", "") + "z"


def arguments(rng):
    values = {
        "s": rng.choice([text(rng), "12", "true", "", " \n"]),
        "i": rng.randint(-(2**62), 2**62),
        "x": rng.uniform(-1, 1) * 10 ** rng.randint(-9, 20),
        "b": rng.random() < 0.5,
        "a": [text(rng), 1, None, False],
        "o": {text(rng): {}},
        "n": rng.choice([None, "12"]),
    }
    return {key: values[key] for key in rng.sample(sorted(values), rng.randrange(5))}


def test_messages_survive_the_round_trip(setup):
    model, render = setup
    rng = random.Random(0)
    for _ in range(40):
        reasons = rng.random() < 0.7
        calls = [(rng.choice(["f", "g.h"]), arguments(rng)) for _ in range(rng.randrange(4))]
        content = text(rng) if not calls or (model.style == "tags" and rng.random() < 0.5) else None
        reasoning = text(rng) if reasons else None
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        message["tool_calls"] = [
            {"id": f"c{i}", "function": {"name": name, "arguments": given}}
            for i, (name, given) in enumerate(calls)
        ]
        opening = [{"role": "system", "content": text(rng)}, {"role": "user", "content": text(rng)}]
        switch = {"enable_thinking": reasons, "reasoning": reasons}
        prompt = render(opening, **switch)
        body = {"tools": TOOLS, "reasoning_effort": "high" if reasons else "none"}
        assert model.prompt(messages=opening, **body) == prompt

        turn = render([*opening, message], add_generation_prompt=False)
        if model.style == "actions":  # the template indents a turn that has calls
            turn = re.sub(r"(<\|CHATBOT_TOKEN\|>) +", r"\1", turn)
        assert turn.startswith(prompt)
        model.says(turn[len(prompt) :].removesuffix(END).removesuffix("<|im_end|>\n"), cuts=rng)
        (choice,) = both_ways(model.client, body | {"messages": opening})
        assert summary(choice) == (reasoning, content, calls)

        reply = model.client.call(CHAT, body | {"messages": opening})["choices"][0]["message"]
        picture = {"type": "image_url", "image_url": {"url": RED_BLUE.data_url()}}
        sent, shown = [], []
        for i, call in enumerate(reply.get("tool_calls", [])):
            words, result = {"type": "text", "text": text(rng)}, {"role": "tool"}
            sent.append(result | {"tool_call_id": call["id"], "content": [words, picture]})
            shown.append(result | {"tool_call_id": f"c{i}", "content": [words, {"type": "image"}]})
        follow = [] if calls else [{"role": "user", "content": "And?"}]
        replayed = model.prompt(messages=[*opening, reply, *sent, *follow], **body)
        replayed = re.sub(r"<\|START_OF_IMG\|>.*?<\|END_OF_IMG\|>", "<|IMG_PATCH|>", replayed)
        assert replayed == render([*opening, message, *shown, *follow], **switch)


def test_each_template_keeps_its_own_default(setup):
    model, render = setup
    messages = [{"role": "user", "content": "Hi"}]
    prompt = render(messages, tools=None)
    assert model.prompt(messages=messages) == prompt
    model.says("Words")
    reasons = prompt.endswith(("<think>\n", "<|START_THINKING|>"))
    (choice,) = both_ways(model.client, {"messages": messages})
    assert summary(choice) == (("Words", "", []) if reasons else (None, "Words", []))


def test_late_system_messages_reach_the_model(setup):
    model, _ = setup
    roles = ["developer", "system", "user", "system"]
    prompt = model.prompt(messages=[{"role": r, "content": f"#{i}#"} for i, r in enumerate(roles)])
    assert re.findall(r"#(\d)#", prompt) == list("0132" if model.style == "tags" else "0123")


def test_a_template_that_reads_response_format_gets_it(setup):
    model, render = setup
    messages, schema = [{"role": "user", "content": "Hi"}], {"type": "object", "title": "é"}
    given = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    shown = {"json_schema": json.dumps(schema, ensure_ascii=False)}
    expected = render(messages, tools=None, response_format=shown)
    assert model.prompt(messages=messages, response_format=given) == expected
