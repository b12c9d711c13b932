"""What guards a router that others can reach: keys, TLS and CORS, and HTTP as clients speak it."""

import contextlib
import http.client
import json
import socket
import ssl
import subprocess

import openai
import pytest

from api_tools import (
    CHAT,
    COLOUR,
    COUNT,
    ENDLESS,
    LOOK,
    Router,
    ask,
    assert_refused,
    request_head,
    stalled,
    text_of,
    wait_for,
    wait_until_idle,
)
from cluster import PATIENCE, Client, Cluster, Reply, run, wait_until

APP = "https://app.example"
KEYS = ("first-key", "second-key")
OPEN_ROUTES = {"/", "/health", "/live", "/metrics", "/openapi.json", "/version"}
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,x-stainless-os",
}


def make_certificate(folder):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    command += " -subj /CN=router -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert", folder / "key"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def guarded(certificate, tmp_path_factory):
    """`tessera serve` with every guard on."""
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_bytes(f"\ufeff# the shop\r\n{KEYS[0]}\r\n\r\n  {KEYS[1]} ".encode())
    flags = ["--api-key-file", keys, "--ssl-certfile", certificate[0], "--ssl-keyfile"]
    flags += [certificate[1], "--allowed-origins", json.dumps([APP]), "--max-body-bytes", "1m"]
    with Cluster(COLOUR, *flags) as cluster:
        cluster.api_key = KEYS[0]
        yield cluster


@pytest.fixture(scope="module")
def plain():
    with Router("--max-requests", 1, "--max-body-bytes", "4m") as router:
        router.add("encoder")
        router.add("worker")
        yield router


def connect(client, tls=None):
    connection = socket.create_connection((client.host, client.port), PATIENCE)
    tls = tls or client.tls
    return tls.wrap_socket(connection, server_hostname=client.host) if tls else connection


def read_reply(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def flood(send, mebibytes=256):
    for _ in range(mebibytes):
        send(bytes(1 << 20))


def test_every_route_but_the_open_ones_needs_a_key(guarded, certificate):
    stranger = Client(guarded.url, trust=certificate[0])
    paths = stranger.call("/openapi.json")["paths"]
    for path, methods in paths.items():
        for method in methods:
            reply = stranger.request(method.upper(), path, {} if method == "post" else None)
            assert reply.status == (200 if path in OPEN_ROUTES else 401), path
            assert (methods[method].get("security") == []) == (path in OPEN_ROUTES)
    for path in ("/health/../v1/cluster", "/%76%31/cluster", "/v1/cluster?/live", "//v1/cluster"):
        assert stranger.get(path).headers["WWW-Authenticate"] == "Bearer"
    assert stranger.post("/v1/systemone", {}).json() == {"detail": "a valid bearer key is required"}


def test_each_key_of_the_file_and_nothing_else(guarded):
    def status(header):
        return guarded.get("/v1/cluster", {"Authorization": header}).status

    assert {status(h) for h in (f"Bearer {KEYS[0]}", f"bearer  {KEYS[1]}")} == {200}
    wrong = ["", "Bearer ", "Bearer # the shop", "Bearer first", KEYS[0], f"Basic {KEYS[0]}"]
    assert {status(header) for header in wrong} == {401}
    assert KEYS[0] not in guarded.log


def test_a_key_may_end_in_a_newline_as_a_secret_does():
    env = {"TESSERA_API_KEY": "k\n"}
    with Cluster(COLOUR, env=env) as cluster:
        assert [Client(cluster.url, k).get("/v1/models").status for k in (None, "k")] == [401, 200]
        done = run("tessera", "probe", "--url", cluster.url, "--none", "Hello", env=env)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("flag", ["--ssl-certfile", "--allowed-media-domains", "--lora"])
def test_serve_does_not_take_an_empty_flag_for_none(flag):
    done = run("tessera", "serve", COLOUR, "--port", 0, flag, "")
    assert done.returncode == 1 and f"{flag} is empty" in done.stderr


def test_an_upload_with_no_key_gives_way_when_memory_is_short():
    with Router("--api-key", "k", "--body-memory", "2m") as router, connect(router) as stranger:
        stranger.sendall(request_head(CHAT, 120 << 20))
        with pytest.raises(ConnectionError):
            flood(stranger.sendall, 119)
        padded = b'{"prompt": "x"}'.ljust(1_900_000)
        assert_refused(router.post("/tokenize", padded), 401, "API key")
        assert Client(router.url, "k").post("/tokenize", padded).status == 200


def test_a_body_that_the_next_request_keeps_in_memory_still_counts():
    """h2o frees a connection's buffer only once it is empty."""
    body_and_a_byte = request_head(CHAT, 3 << 20) + bytes(3 << 20) + b"G"
    with Router("--api-key", "k", "--body-memory", "8m") as router, contextlib.ExitStack() as stack:
        for _ in range(20):
            with contextlib.suppress(ConnectionError):
                stranger = stack.enter_context(connect(router))
                stranger.sendall(body_and_a_byte)
                stranger.recv(1)
        wait_until(lambda: router.metrics()["tessera_http_connections"] < 10, "them to be dropped")


def test_streams_and_departures_over_tls(guarded):
    assert guarded.url.startswith("https://")
    assert text_of(guarded.stream(CHAT, ask(COUNT))) == COUNT.answer
    with contextlib.closing(guarded.stream(CHAT, ENDLESS)) as events:
        next(events)
    wait_until_idle(guarded)
    assert guarded.metrics()['tessera_request_success_total{finished_reason="abort"}'] == 1


def test_our_own_tools_pass_the_guards(guarded, certificate):
    env = {"SSL_CERT_FILE": certificate[0], "TESSERA_API_KEY": KEYS[1]}
    worker = guarded.members("worker")[0]["id"]
    for command in (["probe", "--none", "hi"], ["drain", worker], ["drain", worker, "--undo"]):
        done = run("tessera", *command, "--url", guarded.url, env=env)
        assert done.returncode == 0, done.stderr
    load = ["--base-url", guarded.url, "--num-prompts", 2, "--output-len", 2]
    done = run("tessera-loadtest", *load, env=env)
    assert done.returncode == 0, done.stderr
    untrusting = run("tessera", "drain", worker, "--url", guarded.url)
    assert untrusting.returncode == 1
    assert "certificate" in untrusting.stderr


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_tls_offers_no_http2(guarded, certificate, version):
    tls = ssl.create_default_context(cafile=certificate[0])
    tls.maximum_version = version
    tls.set_alpn_protocols(["h2", "http/1.1"])
    with connect(guarded, tls) as connection:
        assert connection.selected_alpn_protocol() == "http/1.1"


def test_tls_refuses_plain_text_and_weak_ciphers(guarded, certificate):
    with pytest.raises((ConnectionError, http.client.HTTPException)):
        Client(guarded.url).get("/live")
    weak = ssl.create_default_context(cafile=certificate[0])
    weak.maximum_version = ssl.TLSVersion.TLSv1_2
    weak.set_ciphers("ECDHE-ECDSA-AES128-SHA")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        connect(guarded, weak)


def test_nothing_is_taken_after_tls_has_closed(guarded):
    with (
        connect(guarded) as connection,
        socket.socket(fileno=socket.dup(connection.fileno())) as raw,
    ):
        connection.sendall(request_head(CHAT, 10))
        connection.setblocking(False)
        with contextlib.suppress(OSError):
            connection.unwrap()
        raw.settimeout(1)
        with pytest.raises((ConnectionError, TimeoutError)):
            flood(raw.sendall)


def test_an_allowed_origin(guarded):
    preflight = guarded.request(
        "OPTIONS", CHAT, None, {"Origin": APP, "Authorization": ""} | PREFLIGHT
    )
    assert preflight.status == 200
    assert preflight.headers["Access-Control-Allow-Methods"] == "POST"
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    replies = [
        guarded.post(CHAT, ask(LOOK, stream=True), {"Origin": APP}),
        guarded.post(CHAT, {}, {"Origin": APP, "Authorization": ""}),
        guarded.post(CHAT, bytes(1_000_001), {"Origin": APP}),
    ]
    assert [reply.status for reply in replies] == [200, 401, 413]
    for reply in (preflight, *replies):
        assert reply.headers.get_all("Access-Control-Allow-Origin") == [APP]
        assert reply.headers["Vary"] == "Origin"
        assert "Server-Timing" in reply.headers["Access-Control-Expose-Headers"]
        assert "Access-Control-Allow-Credentials" not in reply.headers


@pytest.mark.parametrize("origin", [f"{APP}.net", APP[:-1], "http://app.example", "null", "*"])
def test_any_other_origin(guarded, origin):
    for method in ("OPTIONS", "GET"):
        reply = guarded.request(method, "/v1/models", None, {"Origin": origin} | PREFLIGHT)
        assert not [name for name in reply.headers if name.lower().startswith("access-control")]


def test_no_origin_is_allowed_by_default(plain):
    page = {"Origin": APP, "Sec-Fetch-Site": "cross-site", "Content-Type": "text/plain"}
    assert "Access-Control-Allow-Origin" not in plain.get("/v1/models", page).headers
    order = {"id": plain.members("worker")[0]["id"]}
    assert_refused(plain.post("/v1/cluster/drain", order, page), 403, "--allowed-origins")
    # As a browser posts over plain HTTP to any host but loopback.
    for origin in (APP, "null", f"http://{plain.host}", f"{plain.url}0"):
        reply = plain.post("/v1/cluster/drain", order, {"Origin": origin})
        assert_refused(reply, 403, "--allowed-origins")
    assert plain.members("worker")
    for own in {"Origin": plain.url}, {"Origin": APP, "Sec-Fetch-Site": "same-origin"}:
        assert plain.post("/v1/cluster/resume", {"id": "nobody"}, own).status == 404


def test_the_other_cors_flags():
    with Router("--allowed-origins", "*") as router:
        assert router.get("/live", {"Origin": APP}).headers["Access-Control-Allow-Origin"] == "*"
    flags = ["--allowed-origins", f"http://localhost:3000,{APP}", "--allow-credentials"]
    with Router(*flags, "--allowed-methods", '["GET"]', "--allowed-headers", "A,B") as router:
        headers = router.request("OPTIONS", CHAT, None, {"Origin": APP} | PREFLIGHT).headers
        assert headers["Access-Control-Allow-Credentials"] == "true"
        assert headers["Access-Control-Allow-Methods"] == "GET"
        assert headers.get_all("Access-Control-Allow-Headers") == ["A, B", "Content-Type"]


def test_an_origin_is_allowed_as_a_browser_spells_it():
    spellings = {
        "https://a.example:443": "https://a.example",
        "http://b.example:80": "http://b.example",
        "HTTPS://C.Example:443/": "https://c.example",
        "http://d.example:3000/": "http://d.example:3000",
        "http://e.example:08080": "http://e.example:8080",
        "https://f.example:": "https://f.example",
        "https://g.example:80": "https://g.example:80",
        "http://h.example:443": "http://h.example:443",
        "http://[0:0:0:0:0:0:0:1]:80": "http://[::1]",
        "http://[::80]": "http://[::80]",
        "app://i.example:443/": "app://i.example:443",
    }
    no_urls = ["https://j.example:port", "https://j.example:65979", "https://j.example%2C%2A"]
    others = [f"{scheme}://{host}.example" for scheme in ("http", "https") for host in "dghj"]
    others += ["http://a.example", "https://a.example:4430", "https://b.example", "app://i.example"]
    with Router("--allowed-origins", json.dumps([*spellings, *no_urls])) as router:

        def allowed(origin):
            return router.get("/live", {"Origin": origin}).headers["Access-Control-Allow-Origin"]

        for origin in *spellings.values(), "https://a.example:443":
            assert allowed(origin) == origin
        for origin in others:
            assert allowed(origin) is None, origin


def test_a_guard_that_cannot_work_stops_the_start(certificate, tmp_path):
    (tmp_path / "blank").write_text("# nobody\n")
    (tmp_path / "wide").write_text("secret\r\n", "utf-16-le")
    other_key = make_certificate(tmp_path)[1]
    for flags in (
        ["--api-key", ""],
        ["--api-key", "\n"],
        ["--api-key", "a\nb"],
        ["--api-key-file", tmp_path / "blank"],
        ["--api-key-file", tmp_path / "wide"],
        ["--api-key-file", tmp_path / "absent"],
        ["--ssl-certfile", tmp_path / "absent"],
        ["--ssl-keyfile", certificate[1]],
        ["--ssl-keyfile", other_key, "--ssl-certfile", certificate[0]],
        ["--allowed-origins", f"{APP}/chat"],
        ["--allowed-origins", f"{APP}//"],
        ["--allowed-origins", "https:///"],
        ["--allowed-origins", "*/"],
        ["--allowed-origins", "['*']"],
        ["--allowed-origins", "[1]"],
        ["--allowed-headers", '["a\\r\\nb"]'],
        ["--allow-credentials", "--allowed-origins", '["*"]'],
    ):
        env = {"TESSERA_ROUTER": f"ipc://{tmp_path}/router", "TESSERA_PORT": 0}
        done = run("tessera-router", COLOUR, *flags, env=env)
        assert done.returncode == 1, flags
        assert flags[0] in done.stderr.splitlines()[-1]


def curl(*args, body=b""):
    command = ["curl", "--noproxy", "*", "--silent", "--verbose", "--max-time", PATIENCE, *args]
    return subprocess.run(list(map(str, command)), input=body, capture_output=True)


def test_curl_is_told_to_continue_with_a_large_body(plain):
    body = json.dumps(ask(LOOK)).encode().ljust(2 << 20)
    done = curl(plain.url + CHAT, "--json", "@-", "--expect100-timeout", PATIENCE, body=body)
    assert b"< HTTP/1.1 100 Continue" in done.stderr
    assert json.loads(done.stdout)["choices"][0]["message"]["content"] == LOOK.answer


def test_an_h2c_upgrade_is_ignored_and_its_chunked_body_read(plain):
    chunked = ["--header", "Transfer-Encoding: chunked", "--json", "@-"]
    done = curl(plain.url + CHAT, "--http2", *chunked, body=json.dumps(ask(LOOK)).encode())
    assert b"> Upgrade: h2c" in done.stderr
    assert b"< HTTP/1.1 200" in done.stderr
    assert json.loads(done.stdout)["choices"][0]["message"]["content"] == LOOK.answer
    with connect(plain) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert read_reply(connection).status == 400


def test_a_client_that_is_still_sending_gets_its_413(plain):
    with connect(plain) as connection:
        connection.sendall(request_head("/v1/decisions", 64 << 20))
        flood(connection.sendall, 64)
        assert "--max-body-bytes" in read_reply(connection).json()["detail"]
    wait_for(plain, http_connections=1)


def test_every_reply_has_the_request_id(plain):
    ids = {"X-Request-ID": "trace-7", "X-Correlation-ID": "session-1"}
    replies = [plain.get(path, ids) for path in ("/health", "/nowhere", CHAT)]
    replies += [plain.post(CHAT, body, ids) for body in (ask(LOOK), {}, bytes(4_000_001))]
    assert [reply.status for reply in replies] == [200, 404, 405, 200, 400, 413]
    assert {reply.headers["X-Request-Id"] for reply in replies} == {"trace-7"}
    assert " " not in plain.get("/live", {"X-Request-Id": "a b"}).headers["X-Request-Id"]


def test_the_openai_client_retries_overload_and_not_bad_input(plain):
    def errors(cause):
        return plain.metrics()[f'tessera_request_errors_total{{cause="{cause}"}}']

    client = plain.openai.with_options(max_retries=1)
    invalid = errors("invalid")
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(model="", messages=[])
    assert errors("invalid") == invalid + 1
    with stalled(plain, ENDLESS), pytest.raises(openai.RateLimitError) as refusal:
        client.chat.completions.create(model="", messages=LOOK.messages())
    assert refusal.value.response.headers["Retry-After"] == "1"
    assert errors("overloaded") == 2
    wait_until(lambda: plain.post(CHAT, ask(LOOK)).status == 200, "room")
