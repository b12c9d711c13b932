"""The API page's examples, the OpenAPI file and the page about vLLM say what the server does."""

import contextlib
import io
import json
import re
import subprocess

import jsonschema
import openapi_spec_validator
import pytest

from api_tools import CHAT, COLOUR, LOOK, ask, assert_refused
from cluster import PATIENCE, ROOT, environment, run
from colour_task import Picture
from decision_tools import d3_cases, write_d3

DOCS = ROOT / "docs"
JSON = "application/json"
TEXT = "/v1/completions"
NO_FIELD_TAKES = [[[0.5]]]


@pytest.fixture(scope="module")
def cluster(serve):
    return serve(COLOUR)


@pytest.fixture(scope="module")
def spec(cluster):
    return cluster.call("/openapi.json")


def shortened(value, shown):
    """The value without the keys that `shown` leaves out."""
    if isinstance(value, dict) and isinstance(shown, dict):
        return {key: shortened(value[key], shown[key]) for key in value if key in shown}
    if isinstance(value, list) and len(value) == len(shown):
        return list(map(shortened, value, shown))
    return value


def test_the_examples_give_the_replies_shown(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(Picture("red", "blue", (95, 31), "JPEG").file())
    page = (DOCS / "api.md").read_text().replace("http://127.0.0.1:8000", cluster.url)
    names, output, compared = {"__name__": "example"}, None, 0
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page, re.M | re.S):
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(text, names)
            output = printed.getvalue()
        elif language == "sh":
            env = environment({"no_proxy": "*"})
            output = subprocess.check_output(["bash", "-ec", text], env=env, timeout=PATIENCE)
        elif language == "json":
            assert shortened(json.loads(output), json.loads(text)) == json.loads(text)
        elif language == "text":
            assert output == text
        compared += language in ("json", "text")
    assert compared > 0


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_the_openapi_file_is_valid_and_has_every_route(cluster, spec):
    openapi_spec_validator.validate(spec)
    assert spec["info"]["version"] == cluster.call("/version")["version"]
    table = re.findall(r'^    \{"(/[^"]*)",', (ROOT / "router/api/routes.c").read_text(), re.M)
    assert sorted(spec["paths"]) == sorted(table)
    listed = re.findall(r"`(GET|POST) (/\S*)`", (DOCS / "api.md").read_text())
    assert {(m.lower(), p) for m, p in listed} == {(*ms, p) for p, ms in spec["paths"].items()}
    for path, (method,) in spec["paths"].items():
        assert cluster.request("PUT", path).headers["Allow"].startswith(method.upper())


def resolve(spec, node):
    if "$ref" not in node:
        return node
    _, _, kind, name = node["$ref"].split("/")
    return spec["components"][kind][name]


def fields_of(spec, schema):
    schema = resolve(spec, schema)
    parts = (fields_of(spec, part) for part in schema.get("allOf", []))
    return set(schema.get("properties", [])).union(*parts)


def request_schema(spec, path):
    return spec["paths"][path]["post"]["requestBody"]["content"][JSON]["schema"]


def exchange(cluster, spec, path, body=None):
    """Makes a call, of which the reply, and the request if it succeeds, must fit the file."""

    def validate(value, schema):
        jsonschema.Draft202012Validator(spec | schema).validate(value)

    reply = cluster.post(path, body) if body is not None else cluster.get(path)
    (operation,) = spec["paths"][path].values()
    responses = operation["responses"]
    response = resolve(spec, responses.get(str(reply.status)) or responses["default"])
    kind = reply.headers.get_content_type()
    schema = response["content"][kind]["schema"]
    if kind in (JSON, "application/x-ndjson", "text/event-stream"):
        lines = [reply.text] if kind == JSON else re.findall(r"\{.*", reply.text)
        for line in lines:
            validate(json.loads(line), schema)
    if body is not None and reply.status == 200:
        validate(body, request_schema(spec, path))
    return reply.status


def test_calls_fit_the_openapi_file(cluster, spec):
    options = {"n": 2, "return_token_ids": True, "stream_options": {"include_usage": True}}
    calls = [(path, None) for path, methods in spec["paths"].items() if "get" in methods]
    for stream in (False, True):
        calls += [
            (CHAT, ask(LOOK, logprobs=True, top_logprobs=2, stream=stream, **options)),
            (TEXT, {"prompt": "I", "logprobs": 2, "stream": stream, **options}),
            ("/generate", {"text": "I", "streaming": stream, "model_kwargs": {"max_tokens": 2}}),
        ]
    calls += [(path, ask(LOOK)) for path in ("/tokenize", "/encode")]
    calls += [("/detokenize", {"tokens": [70]}), ("/v1/cluster/resume", {"id": "worker-0"})]
    for path, body in calls:
        assert exchange(cluster, spec, path, body) == 200, path
    for path in (path for path, methods in spec["paths"].items() if "post" in methods):
        assert 400 <= exchange(cluster, spec, path, {}) < 500, path


def test_decisions_fit_the_openapi_file(serve, spec, tmp_path):
    cluster = serve(write_d3(tmp_path / "d3"))
    assert exchange(cluster, spec, "/v1/systemone", d3_cases()["transparent picture"]) == 200
    assert exchange(cluster, spec, "/v1/decisions", {"questions": {"q": {}}}) == 422
    assert exchange(cluster, spec, "/v1/systemone/models") == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, ask(LOOK, max_tokens=1)),
        (TEXT, {"prompt": "I"}),
        ("/generate", {"text": "I"}),
        ("/detokenize", {"tokens": []}),
    ],
)
def test_every_field_of_the_openapi_file_is_read(cluster, spec, path, body):
    for field in fields_of(spec, request_schema(spec, path)):
        assert_refused(cluster.post(path, body | {field: NO_FIELD_TAKES}), 400, field)


def vllm_rows(heading):
    """Each of vLLM's names under the heading, with its verdict and the names in its notes."""
    section = (DOCS / "vllm.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*`) \| (.*?) \|(.*)\|$", section, re.M)
    assert {verdict for _, verdict, _ in rows} - {"refused"} == {"same", "not needed"}
    for names, verdict, notes in rows:
        for name in re.findall(r"`(.+?)`", names):
            yield name, verdict, re.findall(r"`(.+?)`", notes)


def test_vllms_flags():
    usage = run("tessera", "serve", "--help").stdout.replace("[no-]", "")
    ours = set(re.findall(r"^  (--[\w-]+)", usage, re.M))
    for flag, verdict, notes in vllm_rows("Flags"):
        assert (flag in ours) == (verdict == "same"), flag
        assert {name for name in notes if name.startswith("--")} <= ours


def test_vllms_fields(cluster, spec):
    honoured = fields_of(spec, request_schema(spec, CHAT))
    for field, verdict, _ in vllm_rows("Request fields"):
        assert (field in honoured) == (verdict == "same"), field
        reply = cluster.post(CHAT, ask(LOOK, max_tokens=1) | {field: NO_FIELD_TAKES})
        if verdict == "not needed":
            assert reply.status == 200, field
        elif verdict == "refused":
            assert_refused(reply, 400, f"{field} is not supported")


def test_vllms_metrics_and_our_own(cluster):
    ours = set(re.findall(r"^# TYPE tessera_(\w+)", cluster.get("/metrics").text, re.M))
    for metric, verdict, notes in vllm_rows("Metrics"):
        assert (metric in ours) == (verdict == "same"), metric
        assert set(notes) <= ours
    assert ours <= set(re.findall(r"`(\w+)", (DOCS / "metrics.md").read_text()))
