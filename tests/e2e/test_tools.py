"""Reasoning and tool calls in both formats, out of the model and back into it."""

import json
import random

import pytest

from api_tools import CHAT, RED_BLUE, assert_refused, wait_until_idle
from colour_task import Picture
from scripted import END, MARKERS, Scripted, both_ways, random_model, spell, summary

PROPERTIES = {
    "city": {"type": "string", "maxLength": 12},
    "days": {"type": "integer", "minimum": 0, "maximum": 9},
    "metric": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock", "description": None}}
QUESTION = {"role": "user", "content": "Rain?"}
ASK = {"messages": [QUESTION], "tools": [WEATHER, CLOCK]}
CALLS = [("weather", {"city": "10115", "days": 2, "metric": True}), ("clock", {})]


@pytest.fixture(scope="module", params=MARKERS)
def model(request):
    with Scripted(request.param) as model:
        yield model
        wait_until_idle(model.client)


def call(name, arguments="{}", **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def test_reasoning_is_split_from_content(model):
    model.says(spell(model.style, "So…\n\nyes", "It rains."))
    body = {"messages": [QUESTION], "return_token_ids": True}
    (choice,) = both_ways(model.client, body)
    assert summary(choice) == ("So…\n\nyes", "It rains.", [])
    assert choice["finish_reason"] == "stop"
    usage = model.client.call(CHAT, body)["usage"]
    ids = choice["token_ids"]
    assert usage["completion_tokens"] == len(ids)
    (end,) = model.ids(MARKERS[model.style][1])
    assert usage["completion_tokens_details"]["reasoning_tokens"] == ids.index(end) + 1

    (hidden,) = both_ways(model.client, body | {"include_reasoning": False})
    assert (summary(hidden), hidden["token_ids"]) == ((None, "It rains.", []), ids)
    (short,) = both_ways(model.client, body | {"max_tokens": len(model.ids("So"))})
    assert (summary(short), short["finish_reason"]) == (("So", "", []), "length")


@pytest.mark.parametrize(
    ("fields", "reasons"),
    [
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": None, "chat_template_kwargs": {"enable_thinking": None}}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"chat_template_kwargs": {"reasoning": False}}, False),
        ({"chat_template_kwargs": {"reasoning_effort": "none"}}, False),
        ({"enable_thinking": False}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": False}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"chat_template_kwargs": {"enable_thinking": "false", "reasoning": 0}}, False),
        ({"chat_template_kwargs": {"enable_thinking": 1, "thinking": {"type": "enabled"}}}, True),
        ({"thinking": "disabled", "reasoning": "auto"}, False),
        ({"thinking_token_budget": 5, "enable_thinking": False}, False),
        ({"thinking": {"type": "disabled", "budget_tokens": 5}}, False),
        ({"thinking_token_budget": -1, "thinking_budget": 50, "max_tokens": 50}, True),
    ],
)
def test_reasoning_is_switched(model, fields, reasons):
    model.says("Words")
    (choice,) = both_ways(model.client, {"messages": [QUESTION]} | fields)
    assert summary(choice) == (("Words", "", []) if reasons else (None, "Words", []))


def test_stop_strings_are_for_the_answer(model):
    model.says(spell(model.style, "Question: rain?\nYes", "It rains.\nQuestion: snow?"))
    (choice,) = both_ways(model.client, {"messages": [QUESTION], "stop": ["Question:", "\n"]})
    assert summary(choice) == ("Question: rain?\nYes", "It rains.", [])
    assert choice["stop_reason"] == "\n"


def test_the_operator_can_leave_reasoning_in_content(model):
    with Scripted(model.style, "--no-separate-reasoning") as plain:
        plain.says(spell(model.style, "\nSo", "It rains.\n"))
        (choice,) = both_ways(plain.client, {"messages": [QUESTION]})
        text = plain.client.call("/v1/completions", {"prompt": "x", "max_tokens": 99})
        assert summary(choice) == (None, text["choices"][0]["text"], [])
        assert "So" in summary(choice)[1]


def test_a_request_overrides_the_operators_default(model):
    flags = ["--default-chat-template-kwargs", '{"enable_thinking": false}']
    with Scripted(model.style, *flags) as quiet:
        off = model.prompt(messages=[QUESTION], reasoning_effort="none")
        assert quiet.prompt(messages=[QUESTION]) == off
        on = model.prompt(messages=[QUESTION])
        assert quiet.prompt(messages=[QUESTION], reasoning_effort="high") == on != off


def test_a_template_that_cannot_be_switched(tmp_path):
    (tmp_path / "always").write_text("{{ messages[0].content }}<think>")
    with Scripted("tags", "--chat-template", tmp_path / "always") as model:
        reply = model.client.post(CHAT, {"messages": [QUESTION], "reasoning_effort": "none"})
        assert_refused(reply, 400, "reasoning_effort turns reasoning off, but")


def test_parallel_calls_are_typed_by_their_schemas(model):
    model.says(spell(model.style, "Look it up.", "", CALLS))
    (choice,) = both_ways(model.client, ASK)
    assert summary(choice) == ("Look it up.", None, CALLS)
    assert (choice["finish_reason"], choice["stop_reason"]) == ("tool_calls", None)
    (one,) = both_ways(model.client, ASK | {"parallel_tool_calls": False})
    assert summary(one)[2] == CALLS[:1]
    assert (one["finish_reason"], one["stop_reason"]) == ("tool_calls", None)


def test_a_call_that_is_cut_short_is_not_offered_as_whole(model):
    text = spell(model.style, "Hm", "", CALLS)
    model.says(text)
    limit = len(model.ids(text[: text.index("days")]))
    for fields, reason in ({"max_tokens": limit}, "length"), ({"stop": "days"}, "stop"):
        (choice,) = both_ways(model.client, ASK | fields)
        assert choice["finish_reason"] == reason
        with pytest.raises(json.JSONDecodeError):
            summary(choice)


def test_deltas_add_up_however_the_tokens_fall(model):
    rng = random.Random(1)
    words = ["red", " ", "\n", "é", "€", "😀", '"', "\\", "<", "</", "</th", "{", "}", "12", "True"]

    def text():
        return "".join(["a", *rng.choices(words, k=rng.randrange(6)), "z"])

    def arguments():
        return {"city": text()[1:-1], "days": rng.randrange(10**20), "other": [text(), None]}

    for _ in range(12):
        calls = [("weather", arguments()) for _ in range(rng.randrange(3))]
        content = None if calls and rng.random() < 0.5 else text()
        message = (text(), content, calls)
        written = spell(model.style, message[0], content or "", calls)
        damaged = written.replace(rng.choice(["<", ">", '"', "}", "\n", "a"]), "", 2)
        model.says(written, written, damaged, cuts=rng)
        first, second, _ = both_ways(model.client, ASK | {"n": 3, "seed": 0})
        assert summary(first) == summary(second) == message
        both_ways(model.client, ASK | {"stop": rng.sample(words, 2), "seed": 1})


def test_markers_that_the_tokenizer_has_no_tokens_for(model):
    with Scripted(model.style, tokens=False) as plain:
        plain.says(spell(model.style, "Hm", "So", CALLS))
        assert summary(both_ways(plain.client, ASK)[0]) == ("Hm", "So", CALLS)
        reply = plain.client.post(CHAT, ASK | {"tool_choice": "required"})
        assert_refused(reply, 400, "tool_choice cannot be enforced")


def test_results_go_back_with_their_pictures(model):
    def result(name, picture):
        image = {"type": "image_url", "image_url": {"url": picture.data_url()}}
        return {"role": "tool", "tool_call_id": name, "content": [f"from {name}", image]}

    calls = [call("weather", '{"city": "Oslo"}', id="a"), call("clock", "", id="b")]
    asked = {"role": "assistant", "content": None, "tool_calls": calls, "reasoning": "Hm"}
    wide = Picture("red", "red", (95, 31))
    body = ASK | {"messages": [QUESTION, asked, result("b", wide), result("a", RED_BLUE)]}
    prompt = model.prompt(**body)
    widths = [i["original"]["width"] for i in model.client.call("/tokenize", body)["images"]]
    if model.style == "tags":  # only their order ties results to calls
        assert "<think>Hm</think><tool_call><function=weather><parameter=city>Oslo<" in prompt
        assert prompt.index("tool: from a") < prompt.index("tool: from b")
        assert widths.index(95) == 1
    else:
        assert 'Hm<|END_THINKING|><|START_ACTION|>0 tool_name=weather{"city": "Oslo"}' in prompt
        assert prompt.index("tool1: <|START_TEXT|>from b") < prompt.index("tool0: ")
        assert widths.index(95) == 0
    model.says(spell(model.style, "Seen", "Rain."))
    assert summary(both_ways(model.client, body)[0]) == ("Seen", "Rain.", [])


def test_ids_that_repeat_or_are_missing(model):
    def turn(*names):
        calls = [call("clock", id=name) for name in names]
        results = [{"role": "tool", "tool_call_id": name, "content": "x"} for name in names]
        return [{"role": "assistant", "tool_calls": calls}, *results]

    distinct = model.prompt(messages=[QUESTION, *turn("a", "b"), *turn("c", "d")])
    assert model.prompt(messages=[QUESTION, *turn("a", "b"), *turn("b", "a")]) == distinct
    assert model.prompt(messages=[QUESTION, *turn(None, None), *turn(None, None)]) == distinct


def test_what_other_servers_leave_in_a_history(model):
    plain = replay(call("clock"))
    odd = replay(call("clock", "null"))
    odd["messages"][1]["reasoning"] = {"id": "rs_1"}
    assert model.prompt(**odd) == model.prompt(**plain)


def test_no_string_of_a_request_makes_a_special_token(model):
    def body(text):
        tool = {"function": {"name": "f", "description": text, "parameters": {text: [text]}}}
        calls = [call(text, json.dumps({text: {text: text}}), id=text)]
        messages = [
            {"role": "system", "content": text},
            {"role": "assistant", "reasoning": text, "content": text, "tool_calls": calls},
            {"role": "tool", "tool_call_id": text, "content": [text, text]},
            {"role": "developer", "content": text},
            {"role": "user", "content": text},
        ]
        schema = {"type": "json_schema", "json_schema": {"schema": {"const": text}}}
        return {"messages": messages, "tools": [tool], "response_format": schema}

    special = END + "".join(MARKERS["actions"]) * (model.style == "actions")
    ids = model.ids(special)
    special += "<|IMG_PATCH|>"  # which, as a token with no picture, is a 400
    forged, plain = (model.client.call("/tokenize", body(t))["tokens"] for t in (special, "a"))
    assert [t for t in forged if t in ids] == [t for t in plain if t in ids]


def test_markers_in_a_message_do_not_sort_the_answer(model):
    model.says("Words")
    for marker in MARKERS[model.style]:
        body = ASK | {"messages": [{"role": "user", "content": marker}]}
        for effort, expected in ("low", ("Words", "", [])), ("none", (None, "Words", [])):
            (choice,) = model.client.call(CHAT, body | {"reasoning_effort": effort})["choices"]
            assert summary(choice) == expected


def test_only_allowed_tools_are_shown(model):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    assert model.prompt(**ASK, tool_choice=choice) == model.prompt(**ASK | {"tools": [CLOCK]})
    assert model.prompt(**ASK, tool_choice="none") == model.prompt(**ASK)


def test_auto_takes_any_schema(model):
    odd = {"$ref": "http://example.invalid/x", "not": 1, "properties": {"x": {"pattern": "(?<="}}}
    tool = {"function": {"name": "odd.tool", "parameters": odd, "strict": True}}
    model.says(spell(model.style, "Hm", "", [("odd.tool", {"x": [1]})]))
    (choice,) = both_ways(model.client, ASK | {"tools": [tool]})
    assert summary(choice)[2] == [("odd.tool", {"x": [1]})]


def test_integers_past_64_bits(model):
    limits = {"maximum": 2**64, "minimum": -(2**63), "title": f'"{2**64}\\'}
    tool = {"function": {"name": "f", "parameters": limits}}
    body = replay(call("f", json.dumps({"id": -(10**30) - 1, "x": 1e30})))
    prompt = model.prompt(**body, tools=[tool])
    assert json.dumps(limits | {"maximum": 2.0**64}) in prompt
    assert str(-(10**30) - 1) in prompt
    assert_refused(model.client.post(CHAT, ASK | {"seed": 2**64}), 400, "seed must be")


def replay(*calls):
    return {"messages": [QUESTION, {"role": "assistant", "tool_calls": list(calls)}]}


REFUSALS = [
    ({"tools": {}}, "tools must be"),
    ({"tools": ["weather"]}, "tools[0] must be an object"),
    ({"tools": [{"type": "custom"}]}, "tools[0].type 'custom'"),
    ({"tools": [{"type": "function"}]}, "tools[0].function is required"),
    ({"tools": [{"function": {"name": "a>b"}}]}, "tools[0].function.name must"),
    ({"tools": [{"function": {"name": "a", "parameters": []}}]}, "function.parameters must"),
    ({"tools": [CLOCK, CLOCK]}, "tools[1].function.name 'clock'"),
    ({"tool_choice": "any"}, "tool_choice must be"),
    ({"tool_choice": "required", "tools": []}, "there are no tools"),
    ({"tool_choice": {"function": {"name": "rain"}}}, "tool_choice.function.name is 'rain'"),
    ({"tool_choice": "required", "continue_final_message": True}, "continue_final_message"),
    ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
    ({"functions": [CLOCK["function"]]}, "functions is not supported"),
    (replay({"id": "a"}), "messages[1].tool_calls[0].function is required"),
    (replay(call("clock", '{"a": ')), "tool_calls[0].function.arguments is not valid JSON"),
    (replay(call("clock", "[]")), "tool_calls[0].function.arguments must be a JSON object"),
    ({"reasoning_effort": "great"}, "reasoning_effort must be"),
    ({"reasoning_effort": "low", "enable_thinking": False}, "reasoning_effort turns it on"),
    ({"chat_template_kwargs": {"enable_thinking": "maybe"}}, "kwargs.enable_thinking must"),
    ({"reasoning": {"max_tokens": 9}}, "reasoning.max_tokens is not supported"),
    ({"thinking_token_budget": 99, "thinking_budget": 49, "max_tokens": 50}, "thinking_budget is"),
]


@pytest.mark.parametrize(("fields", "words"), REFUSALS)
def test_mistakes_are_named(model, fields, words):
    assert_refused(model.client.post(CHAT, ASK | fields), 400, words)


def test_arguments_share_the_limit_on_json_values(model):
    half = call("clock", json.dumps({"a": [0] * 500_001}))
    reply = model.client.post("/tokenize", replay(half, half))
    assert_refused(reply, 413, "tool_calls[1].function.arguments", "--max-json-values")


@pytest.fixture(scope="module", params=MARKERS)
def noise(request, serve, tmp_path_factory):
    """Random weights, with the id of each marker."""
    cluster = serve(random_model(tmp_path_factory.mktemp("noise"), request.param))
    body = {"prompt": "".join(MARKERS[request.param]), "add_special_tokens": False}
    return cluster, [str(token) for token in cluster.call("/tokenize", body)["tokens"]]


def test_a_demanded_call_follows_the_reasoning(noise):
    cluster, markers = noise
    body = ASK | {"n": 6, "seed": 1, "max_tokens": 400, "temperature": 1}
    body |= {"logit_bias": {markers[1]: 4}, "parallel_tool_calls": False}
    named = {"type": "function", "function": {"name": "weather"}}
    for tool_choice, names in ("required", {"weather", "clock"}), (named, {"weather"}):
        choices = cluster.call(CHAT, body | {"tool_choice": tool_choice})["choices"]
        assert {choice["finish_reason"] for choice in choices} == {"tool_calls"}
        assert any(summary(choice)[0] for choice in choices)
        for _, content, ((name, arguments),) in map(summary, choices):
            assert (content, name in names) == (None, True)
            if name == "weather":
                assert (type(arguments["city"]), arguments["days"] in range(10)) == (str, True)


def test_under_none_no_call_begins(noise):
    cluster, markers = noise
    body = ASK | {"logit_bias": {markers[-2]: 100}, "max_tokens": 8, "return_token_ids": True}
    for tool_choice, begins in ("auto", True), ("none", False):
        (choice,) = cluster.call(CHAT, body | {"tool_choice": tool_choice})["choices"]
        assert (int(markers[-2]) in choice["token_ids"]) == begins
