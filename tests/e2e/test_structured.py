"""Structured output: whatever a model with random weights writes at temperature 1 is valid."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import schemas
from api_tools import CHAT, assert_refused, read_events, stalled, token_id
from cluster import FIXTURES, Cluster, wait_until
from scripted import MARKERS, add_up, both_ways, random_model, summary

STYLES = list(MARKERS)
# Left to chance, a string would run for hundreds of tokens, and reasoning for longer.
CLOSERS = {'"': 4, "]": 2, "}": 2, ",": 1.5, "@": 1.5, ".": 1}
LONGEST = 1200


class Model:
    def __init__(self, cluster, style):
        self.cluster, self.style = cluster, style
        closers = CLOSERS | {MARKERS[style][1]: 5, "<|END_OF_TURN_TOKEN|>": 2}
        self.bias = {token_id(cluster, text): bias for text, bias in closers.items()}

    def body(self, seed, **fields):
        messages = [{"role": "user", "content": "What do you see?"}]
        sampling = {"temperature": 1, "seed": seed, "logit_bias": self.bias}
        return {"messages": messages, "max_tokens": LONGEST} | sampling | fields

    def choices(self, bodies):
        with ThreadPoolExecutor(32) as clients:
            return list(clients.map(lambda b: self.cluster.call(CHAT, b)["choices"][0], bodies))


@pytest.fixture(scope="module")
def models(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for style in STYLES:  # The model cannot read the tools, which would be most of its work.
        template = random_model(folder, style) / "chat_template.jinja"
        template.write_text("{%- set tools = [] -%}" + template.read_text())
    return {style: Model(serve(folder / style), style) for style in STYLES}


@pytest.fixture(params=STYLES)
def model(request, models):
    return models[request.param]


def as_schema(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


def tool(name, parameters=None, **more):
    function = {"name": name, **more} | ({"parameters": parameters} if parameters else {})
    return {"type": "function", "function": function}


def finished(choices, reason):
    """Nearly all must be, or their validity would say little."""
    done = [(i, choice) for i, choice in enumerate(choices) if choice["finish_reason"] == reason]
    assert {choice["finish_reason"] for choice in choices} <= {reason, "length"}
    assert len(done) >= 0.9 * len(choices)
    return done


def test_every_answer_fits_its_schema(model):
    first = 1000 * STYLES.index(model.style)
    made = [schemas.sample(first + i)[0] for i in range(200)]
    choices = model.choices(model.body(i, **as_schema(schema)) for i, schema in enumerate(made))
    for i, choice in finished(choices, "stop"):
        schemas.validator(made[i]).validate(json.loads(choice["message"]["content"]))
    assert any(choice["message"].get("reasoning") for choice in choices)


@pytest.mark.parametrize("kind", schemas.MODELS)
def test_pydantic_reads_what_its_schema_gives(models, kind):
    model, schema = models["tags"], kind.model_json_schema()
    for _, choice in finished(
        model.choices(model.body(i, **as_schema(schema)) for i in range(10)), "stop"
    ):
        schemas.validator(schema).validate(json.loads(choice["message"]["content"]))
        kind.model_validate_json(choice["message"]["content"])


def test_the_openai_client_parses_in_strict_mode(model):
    completion = model.cluster.openai.chat.completions.parse(
        model=model.cluster.call("/v1/models")["data"][0]["id"],
        response_format=schemas.Person,
        **model.body(1, n=3),
    )
    people = [choice.message.parsed for choice in completion.choices]
    assert all(isinstance(person, schemas.Person) for person in people)
    assert people[0] != people[1] != people[2]


@pytest.mark.parametrize("effort", ["none", "high"])
def test_json_object(model, effort):
    fields = {"response_format": {"type": "json_object"}, "reasoning_effort": effort}
    choices = model.choices(model.body(i, **fields) for i in range(20))
    for _, choice in finished(choices, "stop"):
        assert isinstance(json.loads(choice["message"]["content"]), dict)
    assert any(c["message"].get("reasoning") for c in choices) == (effort == "high")


def test_white_space_cannot_go_on(model):
    blanks = {token_id(model.cluster, text): 100 for text in (" ", "\n", "\t", "\n\n")}
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    body = model.body(0, **as_schema(schema), logit_bias=blanks, reasoning_effort="none")
    (choice,) = both_ways(model.cluster, body)
    assert choice["finish_reason"] == "stop"
    assert json.loads(choice["message"]["content"]) == [1, 1]


def with_short_strings(schema):
    """A bare string ends at a tag of 13 bytes, which chance never writes."""
    if isinstance(schema, list):
        return [with_short_strings(item) for item in schema]
    if not isinstance(schema, dict) or {"const", "enum"} & schema.keys():
        return schema
    inner = {key: with_short_strings(value) for key, value in schema.items()}
    if schema.get("type") == "string" or schema.get("description") == "anything":
        return {"type": "string", "maxLength": 40} | inner
    return inner | ({"additionalProperties": False} if "properties" in schema else {})


def test_required_calls_fit_their_tools(model):
    made = [with_short_strings(schemas.sample(i, arguments=True)[0]) for i in range(61)]
    offers = [{"get": made[i], "get_more": made[i + 1], "ping": None} for i in range(60)]
    choices = model.choices(
        model.body(i, tools=[tool(*pair) for pair in offer.items()], tool_choice="required")
        for i, offer in enumerate(offers)
    )
    names = []
    for i, choice in finished(choices, "tool_calls"):
        _, content, calls = summary(choice)
        assert calls and not content
        for name, arguments in calls:
            schemas.validator(offers[i][name] or {"const": {}}).validate(arguments)
            names.append(name)
    assert set(names) == {"get", "get_more", "ping"}
    assert len(names) > len(choices)


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "b"}}}, {"b"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"a", "b"}),
    ],
)
def test_one_call(model, fields, names):
    tools = [tool(name, schemas.Address.model_json_schema()) for name in "ab"]
    called = set()
    for seed in range(8):
        (choice,) = both_ways(model.cluster, model.body(seed, tools=tools, **fields))
        ((name, arguments),) = summary(choice)[2]
        schemas.Address.model_validate(arguments, strict=True)
        called.add(name)
    assert called == names


def test_auto_enforces_strict_tools_and_refuses_no_schema(model):
    odd = {"type": "object", "properties": {"x": {"not": {}}, "y": {"$ref": "#/nowhere"}}}
    tools = [
        tool("cat", schemas.Cat.model_json_schema(), strict=True),
        tool("odd", odd, strict=True),
    ]
    call_start = token_id(model.cluster, MARKERS[model.style][-2])
    bias = model.bias | {call_start: 2, token_id(model.cluster, "c"): 3}
    choices = model.choices(
        model.body(i, tools=tools, logit_bias=bias, max_tokens=400) for i in range(30)
    )
    calls = [
        c for choice in choices if choice["finish_reason"] != "length" for c in summary(choice)[2]
    ]
    cats = [schemas.Cat.model_validate(arguments) for name, arguments in calls if name == "cat"]
    assert cats and any(choice["finish_reason"] == "stop" for choice in choices)
    reply = model.cluster.post(CHAT, model.body(0, tools=tools, tool_choice="required"))
    assert_refused(reply, 400, "tools[1].function.parameters at #/properties/x", "'not'")


def test_a_format_beside_tools_gives_one_or_the_other(model):
    fields = as_schema({"enum": [1, 2]}) | {"tools": [tool("ping", strict=True)]}
    seen = {repr(summary(c)[1:]) for c in model.choices(model.body(i, **fields) for i in range(40))}
    assert {"('1', [])", "('2', [])", "(None, [('ping', {})])"} <= seen
    assert all(
        re.fullmatch(r"\('[12]', \[\]\)|\(None, \[(\('ping', \{\}\),? ?)+\]\)", s) for s in seen
    )


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[a-c]{2}é\d+\n"}}, r"[a-c]{2}é\d+\n"),
        ({"structured_outputs": {"choice": ["yes", "yes!", "(no)"]}}, r"yes!?|\(no\)"),
        ({"structured_outputs": {"json": '{"type": "boolean"}'}}, "true|false"),
        ({"guided_choice": ["a b"]}, "a b"),
        ({"guided_json": {"const": "a"}}, '"a"'),
    ],
)
def test_vllms_fields(model, fields, pattern):
    for _, choice in finished(model.choices(model.body(i, **fields) for i in range(4)), "stop"):
        assert re.fullmatch(pattern, choice["message"]["content"])
    text = {"prompt": "red", "max_tokens": 99, "seed": 1}
    assert re.fullmatch(
        pattern, model.cluster.call("/v1/completions", text | fields)["choices"][0]["text"]
    )


def test_content_keeps_its_own_first_newline_after_reasoning(model):
    body = model.body(0, guided_choice=["\na"], n=8, reasoning_effort="high")
    assert {c["message"]["content"] for c in both_ways(model.cluster, body)} == {"\na"}


WRAPPED = {"name": "x", "strict": True, "schema": {"const": {"a": 1}}}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object", "schema": {"title": "x"}}}, r"(?s)\{.*\}"),
        ({"response_format": {"type": "json_object", "schema": {"const": [1]}}}, r"\[1\]"),
        ({"response_format": {"type": "json_object", "json_schema": WRAPPED}}, r'\{"a": 1\}'),
        ({"guided_json": WRAPPED}, r'\{"a": 1\}'),
    ],
)
def test_a_schema_counts_wherever_clients_put_it(models, fields, pattern):
    model = models["tags"]
    bodies = (model.body(i, reasoning_effort="none", **fields) for i in range(10))
    for _, choice in finished(model.choices(bodies), "stop"):
        assert re.fullmatch(pattern, choice["message"]["content"])


def test_a_call_that_a_stop_token_cuts_short_is_not_made_to_look_whole(models):
    model = models["tags"]
    parameters = {"properties": {"a": {"const": 1}, "Z": {"const": 2}}, "required": ["a", "Z"]}
    fields = {"tools": [tool("f", parameters)], "tool_choice": "required"}
    stops = [token_id(model.cluster, "Z")]
    body = model.body(0, stop_token_ids=stops, reasoning_effort="none", **fields)
    (choice,) = both_ways(model.cluster, body)
    assert choice["finish_reason"] == "stop"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"a": 1'


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.01}, {"min_p": 1}]
)
def test_the_mask_comes_before_any_cut(models, sampling):
    model = models["tags"]
    body = model.body(0, guided_choice=["~|"], reasoning_effort="none", **sampling)
    assert model.choices([body])[0]["message"]["content"] == "~|"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            as_schema({"items": {"uniqueItems": True}}),
            ["json_schema.schema at #/items", "uniqueItems"],
        ),
        ({"response_format": {"type": "yaml"}}, ["response_format.type"]),
        ({"response_format": {"type": "json_schema"}}, ["response_format.json_schema"]),
        (as_schema({}) | {"guided_regex": "a"}, ["guided_regex", "response_format"]),
        (as_schema({}) | {"min_tokens": 5}, ["min_tokens", "response_format"]),
        ({"structured_outputs": {"grammar": "root ::= a"}}, ["structured_outputs.grammar"]),
        ({"structured_outputs": {"regex": "(a"}}, ["structured_outputs.regex", "not closed"]),
        ({"structured_outputs": {"choice": []}}, ["structured_outputs.choice"]),
        ({"structured_outputs": {"json": "{"}}, ["structured_outputs.json"]),
        ({"guided_regex": "[acegikmo]{5000}", "n": 128}, ["n is 128", "grammar"]),
    ],
)
def test_refusals_name_the_field(models, fields, words):
    model = models["tags"]
    assert_refused(model.cluster.post(CHAT, model.body(0, **fields)), 400, *words)


def test_an_answer_stays_valid_when_its_worker_is_killed():
    item = schemas.Address.model_json_schema()
    schema = {"type": "array", "items": item, "minItems": 30, "maxItems": 30}
    body = {"messages": [{"role": "user", "content": "Count"}], "seed": 3, "temperature": 1}
    # Some MB of stream, so it cannot end before it is read.
    body |= as_schema(schema) | {"logprobs": True, "top_logprobs": 20, "stream": True}
    with Cluster(FIXTURES / "tiny-qwen3.5", "--workers", 2) as cluster:
        connection = stalled(cluster, body)
        (holder,) = wait_until(lambda: [m for m in cluster.members("worker") if m["running"]], "it")
        cluster.kill(holder["pid"])
        (choice,) = add_up(read_events(connection))
        assert cluster.metrics()["tessera_request_stream_migrations_total"] == 1
    assert choice["finish_reason"] == "stop"
    schemas.validator(schema).validate(json.loads(choice["message"]["content"]))
