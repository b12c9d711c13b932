"""What real clients send and expect, and two of them unchanged."""

import base64
import json
import re
from typing import Literal

import pydantic
import pytest

from api_tools import (
    CHAT,
    COLOUR,
    COUNT,
    LOOK,
    RED_BLUE,
    answer,
    ask,
    assert_refused,
    generated,
    wait_until_idle,
)
from cluster import FIXTURES
from colour_task import Task
from scripted import MARKERS, Scripted, add_up, both_ways, spell, summary

QUESTION = {"role": "user", "content": "Rain?"}


class Weather(pydantic.BaseModel):
    """The forecast."""

    city: Literal["Oslo", "Rome"]
    days: int = pydantic.Field(ge=0, le=9)


@pytest.fixture
def cluster(serve):
    return serve(COLOUR, "--served-model-name", "m")


@pytest.fixture
def llama(serve):
    return serve(FIXTURES / "tiny-llama", "--served-model-name", "m")


@pytest.fixture(scope="module", params=MARKERS)
def model(request):
    with Scripted(request.param) as model:
        yield model


def test_vllm_bench_serve(cluster):
    messages = LOOK.messages()
    messages[0]["content"].reverse()
    common = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    plain = {"prompt": [70, 71], "repetition_penalty": 1.0, "logprobs": None, "max_tokens": 9}
    for path, body in (
        (CHAT, {"messages": messages, "max_completion_tokens": 9, "temperature": 0.0}),
        ("/v1/completions", plain | {"temperature": 0.0}),
    ):
        reply = cluster.post(
            path, body | common | {"return_token_ids": True}, {"x-request-id": "b"}
        )
        assert re.fullmatch(r"(data: [^\r\n]+\n\n)+", reply.text)
        first, *_, last = (json.loads(line[6:]) for line in reply.text.split("\n\n")[:-2])
        assert len(first["choices"][0]["token_ids"]) == 1, "its time to first token would be false"
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 9)


def test_guidellm(cluster):
    assert cluster.get("/health").status == 200
    name = cluster.call("/v1/models")["data"][0]["id"]
    options = {"include_usage": True, "continuous_usage_stats": True, "unknown": None}
    body = ask(LOOK, model=name, stop=None, ignore_eos=True, max_completion_tokens=9)
    events = cluster.stream(CHAT, body | {"stream_options": options})
    assert [event["usage"]["completion_tokens"] for event in events] == [*range(1, 10), 9]


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_aiperf(cluster, limit):
    body = ask(LOOK, min_tokens=12, stream_options={"include_usage": True}) | {limit: 12}
    body["messages"][0]["name"] = "user-1"
    whole = cluster.post(CHAT, body, {"X-Request-ID": "a", "X-Correlation-ID": "b"}).json()
    assert (whole["object"], whole["usage"]["completion_tokens"]) == ("chat.completion", 12)
    assert [e["object"] for e in cluster.stream(CHAT, body)] == ["chat.completion.chunk"] * 13


def test_openais_optional_fields(cluster):
    reply = cluster.openai.chat.completions.create(
        model="m",
        messages=LOOK.messages(),
        temperature=0,
        store=True,
        metadata={"a": "b"},
        user="u",
        service_tier="auto",
        seed=1,
        reasoning_effort="medium",
        verbosity="low",
        prompt_cache_key="k",
        safety_identifier="s",
        parallel_tool_calls=False,
        modalities=["text"],
        prediction={"type": "content", "content": "I see"},
        stream=True,
        stream_options={"include_obfuscation": False},
        extra_body={"top_k": -1, "chat_template_kwargs": {"enable_thinking": False}, "new": [1]},
    )
    assert "".join(chunk.choices[0].delta.content for chunk in reply) == LOOK.answer


@pytest.mark.parametrize(
    ("field", "value", "harmless"),
    [
        ("best_of", 2, 1.0),
        ("typical_p", 0.5, 1.0),
        ("bad_words", ["a"], []),
        ("function_call", {"name": "f"}, "auto"),
        ("moderation", {"model": "m"}, False),
        ("logprob_token_ids", [1], []),
        ("repetition_detection", {"max_pattern_size": 4}, {"max_pattern_size": 0, "min_count": 2}),
        ("structural_tag", "{}", ""),
        ("dry_multiplier", 0.8, 0.0),
        ("ebnf", "root ::= 'a'", ""),
        ("grammar", "root ::= 'a'", ""),
        ("json_schema", {}, ""),
        ("mirostat", 2, False),
        ("no_repeat_ngram_size", 3, 0),
        ("num_beams", 2, 1),
        ("regex", "a", ""),
        ("top_a", 0.5, 0),
        ("xtc_probability", 0.5, 0),
    ],
)
def test_a_setting_is_refused_unless_it_changes_nothing(cluster, field, value, harmless):
    assert_refused(cluster.post(CHAT, ask(LOOK) | {field: value}), 400, f"{field} is not supported")
    for nothing in harmless, None:
        assert answer(cluster, LOOK, **{field: nothing}) == LOOK.answer
    cluster.call("/tokenize", ask(LOOK) | {field: value})


def test_an_object_is_harmless_while_its_switch_is_off(cluster):
    for off in {}, {"min_count": 2}, {"max_pattern_size": 0.0}, {"max_pattern_size": None}, False:
        assert answer(cluster, LOOK, repetition_detection=off) == LOOK.answer
    for on in {"max_pattern_size": 1, "min_count": 0}, True, 0, [0]:
        reply = cluster.post(CHAT, ask(LOOK) | {"repetition_detection": on})
        assert_refused(reply, 400, "repetition_detection is not supported")
    for no_switch in {}, {"type": "json_object"}, {"type": "text", "schema": {}}:
        reply = cluster.post("/generate", {"text": "Hi", "response_format": no_switch})
        assert_refused(reply, 400, "response_format is not supported on this route")


def test_settings_with_nothing_to_act_on_are_ignored(cluster):
    """This model cannot reason, and there is no grammar."""
    idle = {"thinking_token_budget": 1, "thinking_budget": 0, "include_reasoning": False}
    idle |= {"enable_thinking": False, "guided_whitespace_pattern": " ", "guided_choice": []}
    assert answer(cluster, LOOK, response_format=[], **idle) == LOOK.answer
    cluster.call("/v1/completions", {"prompt": "I see"} | idle)
    short = {"max_tokens": 1}
    assert generated(cluster.post("/generate", {"text": "Hi", "model_kwargs": short | idle} | idle))
    reply = cluster.post(CHAT, ask(LOOK, guided_regex="a", **idle))
    assert_refused(reply, 400, "guided_whitespace_pattern is not supported")


def test_other_servers_names_count_where_openais_are_absent(cluster, llama):
    assert answer(cluster, LOOK, stop_sequences=[" and"]) == "I see red"
    assert answer(cluster, LOOK, stop_sequences=[" red"], stop=" and") == "I see red"
    assert answer(cluster, LOOK, max_new_tokens=2) == "I see"
    assert answer(cluster, LOOK, max_new_tokens=9, max_output_tokens=9, max_tokens=2) == "I see"
    for limit in -1, 0, 10**6:
        assert answer(cluster, LOOK, max_output_tokens=limit) == LOOK.answer
    usual, other, neither = (
        answer(llama, Task([]), max_tokens=30, **penalty)
        for penalty in ({"repetition_penalty": 0.1}, {"repeat_penalty": 0.1}, {})
    )
    assert usual == other != neither


def test_choices_are_those_of_consecutive_seeds(llama):
    body = {"messages": [QUESTION], "max_tokens": 12, "return_token_ids": True, "stop": "e"}
    alone = [llama.call(CHAT, body | {"seed": 7 + i})["choices"][0] for i in range(3)]
    choices = both_ways(llama, body | {"n": 3, "seed": 7})
    assert choices == [choice | {"index": i} for i, choice in enumerate(alone)]
    assert len({choice["message"]["content"] for choice in choices}) == 3

    text = {"prompt": "Once", "n": 2, "seed": 7, "max_tokens": 5, "ignore_eos": True}
    whole = llama.call("/v1/completions", text)
    prompt = llama.call("/tokenize", {"prompt": "Once"})["count"]
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (prompt, 10)
    pieces = [event["choices"][0] for event in llama.stream("/v1/completions", text)]
    for i, choice in enumerate(whole["choices"]):
        assert "".join(piece["text"] for piece in pieces if piece["index"] == i) == choice["text"]


def test_many_choices_share_a_picture(cluster):
    """openai-node throws unless every choice gets a role and a finish_reason."""
    before = cluster.metrics()
    body = ask(LOOK, n=128, stream_options={"include_usage": True})
    *events, last = cluster.stream(CHAT, body)
    expected = {"message": {"role": "assistant", "content": LOOK.answer}, "finish_reason": "stop"}
    assert [{key: c[key] for key in expected} for c in add_up(events)] == [expected] * 128
    assert last["usage"]["completion_tokens"] == 128 * 7
    grown = {name: value - before[name] for name, value in cluster.metrics().items()}
    assert grown["tessera_encoder_tiles_total"] <= 5
    assert grown["tessera_request_migrations_total"] == 0


def test_a_failure_or_a_departure_ends_every_choice(cluster):
    body = ask(LOOK, n=100)
    cut = base64.b64encode(RED_BLUE.file()[:-900]).decode()
    body["messages"][0]["content"][0]["image_url"]["url"] = f"data:image/png;base64,{cut}"
    assert_refused(cluster.post(CHAT, body), 400, "image 1")
    events = cluster.stream(CHAT, ask(COUNT, n=100, ignore_eos=True, max_tokens=4000))
    next(events)
    events.close()
    wait_until_idle(cluster)


def test_system_messages_anywhere(model):
    def say(role, content):
        return {"role": role, "content": content}

    parts = [{"type": "text", "text": "C"}]
    messages = [say("developer", "A"), say("system", "B"), QUESTION, say("system", parts)]
    if model.style == "tags":  # whose template takes only one
        expected = [say("system", "A\n\nB\n\nC"), QUESTION]
    else:
        expected = [say("system", "A"), say("system", "B"), QUESTION, say("system", "C")]
    prompt = model.prompt(messages=messages)
    assert prompt == model.prompt(messages=expected)
    assert prompt.count("system: ") == len(expected) - 1


def test_replayed_history(model):
    function = {"name": "f", "arguments": {"a": [1.5, "é"]}}
    clean = {"role": "assistant", "content": "", "reasoning": "Why", "reasoning_content": "Why"}
    clean["tool_calls"] = [{"id": "1", "type": "function", "function": function}]
    result = {"role": "tool", "tool_call_id": "1", "content": "Done"}
    expected = model.prompt(messages=[QUESTION, clean, result])
    assert "Why" in expected

    calls = [{"id": "1", "function": function | {"arguments": json.dumps(function["arguments"])}}]
    nulls = dict.fromkeys(["refusal", "audio", "function_call", "name", "annotations"])
    part = {"type": "text", "text": "Rain?", "image_url": None, "cache_control": {}}
    question = {"role": "user", "content": [part], "tool_calls": None}
    for fields in (
        {"reasoning": "Why", "content": None},
        {"reasoning_content": "Why"},
        {"content": [{"type": "thinking", "thinking": "Why"}]},
    ):
        replayed = {"role": "assistant", "tool_calls": calls} | nulls | fields
        assert model.prompt(messages=[question, replayed, result | nulls]) == expected


def test_any_spelling_of_a_body_gives_the_same_prompt(model):
    url = RED_BLUE.data_url()
    content = ["é/😀\n", {"type": "image_url", "image_url": {"url": url}}]
    tool = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}
    body = {"tools": [tool], "messages": [{"role": "user", "content": content}]}
    clean = json.dumps(body, ensure_ascii=False)
    head, data = url.split(",")
    wrapped = "\\r\\n".join(re.findall(".{1,76}", data))
    expected = model.client.call("/tokenize", clean.encode())
    for text in (
        "\ufeff" + clean + "\n",
        json.dumps(body, indent="\t").replace("\n", "\r\n"),
        json.dumps(body, sort_keys=True, separators=(",", ":")),
        json.dumps(body).replace("/", "\\/").replace("role", "r\\u006fle"),
        clean.replace(url, f"{head},{wrapped}"),
    ):
        assert model.client.call("/tokenize", text.encode()) == expected


def test_openai_makes_a_tool_round_trip(model):
    import openai

    completions = model.client.openai.chat.completions
    calls = [("Weather", {"city": "Oslo", "days": 2}), ("Weather", {"city": "Rome", "days": 0})]
    model.says(spell(model.style, "Two places.", "", calls))
    fields = {
        "model": "m",
        "messages": [QUESTION],
        "tools": [openai.pydantic_function_tool(Weather)],
    }
    with completions.stream(**fields, n=2, logprobs=True) as stream:
        streamed = stream.get_final_completion().choices
    parsed = completions.parse(**fields, logprobs=True).choices[0]
    for choice in *streamed, parsed:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (choice.message.reasoning, choice.logprobs) == ("Two places.", parsed.logprobs)
        arguments = [call.function.parsed_arguments for call in choice.message.tool_calls]
        assert arguments == [Weather(**given) for _, given in calls]

    asked = completions.create(**fields).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Wet"} for c in asked.tool_calls]
    model.says(spell(model.style, "Both wet.", "Yes."))
    fields["messages"] += [asked, *results]
    reply = completions.create(**fields, extra_body={"return_token_ids": True})
    assert summary(reply.choices[0].model_dump(exclude_none=True)) == ("Both wet.", "Yes.", [])
    prompt = model.client.call("/detokenize", {"tokens": reply.prompt_token_ids})["prompt"]
    assert re.search("Two places.*Oslo.*Rome.*Wet.*Wet", prompt)


def test_openai_parses_what_random_weights_write(llama):
    fields = {"model": "m", "messages": [QUESTION], "response_format": Weather, "n": 4, "seed": 1}
    parsed = [c.message.parsed for c in llama.openai.chat.completions.parse(**fields).choices]
    assert [type(weather) for weather in parsed] == [Weather] * 4
    with llama.openai.chat.completions.stream(**fields) as stream:
        assert [c.message.parsed for c in stream.get_final_completion().choices] == parsed


def chat_openai(client, **fields):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="m", base_url=f"{client.url}/v1", api_key="none", **fields)


def test_langchain_looks_and_streams(cluster):
    chat = chat_openai(cluster, temperature=0, n=1, stream_usage=True)
    assert chat.invoke(LOOK.messages()).content == LOOK.answer
    first, *rest = chat.stream(Task().messages())
    whole = sum(rest, first)
    assert (whole.content, whole.response_metadata["finish_reason"]) == (Task().answer, "stop")
    assert whole.usage_metadata["output_tokens"] > 0
    assert chat_openai(cluster, temperature=0, max_tokens=3).invoke(LOOK.messages()).content == (
        "I see red"
    )


def test_langchain_gets_structured_output(llama):
    assert isinstance(chat_openai(llama).with_structured_output(Weather).invoke("Rain?"), Weather)


def test_langchain_makes_a_tool_round_trip(model):
    from langchain_core.messages import ToolMessage

    chat = chat_openai(model.client).bind_tools([Weather])
    arguments = {"city": "Oslo", "days": 2}
    model.says(spell(model.style, "Hm", "", [("Weather", arguments)]))
    first, *rest = chat.stream("Rain?")
    asked = chat.invoke("Rain?")
    for message in asked, sum(rest, first):
        assert [(call["name"], call["args"]) for call in message.tool_calls] == [
            ("Weather", arguments)
        ]
    model.says(spell(model.style, "Wet", "Yes."))
    result = ToolMessage("Wet", tool_call_id=asked.tool_calls[0]["id"])
    assert chat.invoke([QUESTION, asked, result]).content == "Yes."
