"""Pictures by URL. Every URL is of a server that these tests start on loopback."""

import contextlib
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from api_tools import (
    CHAT,
    COLOUR,
    LOOK,
    RED_BLUE,
    answer,
    assert_refused,
    generated,
    send_unread,
    wait_until_idle,
)
from cluster import PATIENCE, Cluster, wait_until
from colour_task import QUESTION, Picture
from test_exposure import make_certificate

FILES = {"/a": RED_BLUE.file(), "/b c": Picture("green", "yellow", format="JPEG").file()}
FILES |= {"/page": b"<html>a secret</html>", "/large": bytes(50_001), "/empty": b""}
ALLOWED = ["--allow-private-image-urls", "--allowed-media-domains", "a.invalid, 127.0.0.1"]
LIMITS = ["--max-image-bytes", 50_000, "--max-body-bytes", 100_000, "--max-image-redirects", 2]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = unquote(self.path)
        if path == "/held":
            self.server.release.wait(PATIENCE)
            path = "/a"
        with contextlib.suppress(ConnectionError):
            if path.startswith("/to/"):
                self.reply(302, b"moved", Location=path.removeprefix("/to/"))
            elif path == "/unmeasured":
                self.reply(200, FILES["/large"], length=None)
            elif path == "/short":
                self.reply(200, FILES["/a"], length=40_000)
            else:
                self.reply(200 if path in FILES else 404, FILES.get(path, b"a secret"))

    def reply(self, status, body, length=0, **headers):
        self.send_response(status)
        if length is not None:
            self.send_header("Content-Length", length or len(body))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module", autouse=True)
def no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        yield


@contextlib.contextmanager
def open_site(certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.release = [], threading.Event()
        server.url = f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(*certificate)
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()


@pytest.fixture
def site():
    with open_site() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(serve):
    patient = ["--image-fetch-timeout", PATIENCE, "--preprocess-threads", 1]
    return serve(COLOUR, *ALLOWED, *LIMITS, *patient)


def chat(*urls, **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    content = [*parts, {"type": "text", "text": QUESTION}]
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, **fields}


def text(reply):
    return reply["choices"][0]["message"]["content"]


def test_fetched_pictures_keep_their_places_among_others(cluster, site):
    a, b, inline = f"{site.url}/a", f"{site.url}/b c", RED_BLUE.data_url()
    assert text(cluster.call(CHAT, chat(b, a))) == "I see green and yellow, then red and blue."
    assert text(cluster.call(CHAT, chat(inline, b))) == "I see red and blue, then green and yellow."
    assert sorted(site.requests) == ["/a", "/b%20c", "/b%20c"]
    assert len(cluster.call("/tokenize", chat(*[a, b] * 5))["images"]) == 10
    body = {"text": QUESTION, "images": [a], "model_kwargs": {"temperature": 0}}
    assert generated(cluster.post("/generate", body)) == LOOK.answer
    reply = cluster.post(CHAT, chat(a), {"X-Request-Id": "kept"})
    assert reply.headers["X-Request-Id"] == "kept"


def test_a_signed_url_is_sent_as_it_is_written(cluster, site):
    path = "/a%2Fb;c?key=x%2By%3D&name=a+b,c"
    cluster.post(CHAT, chat(f"{site.url}{path}#part"))
    assert site.requests == [path]


def test_https_needs_a_trusted_certificate_for_its_host(cluster, site, tmp_path):
    certificate = make_certificate(tmp_path)
    env = {"SSL_CERT_FILE": certificate[0]}
    with (
        open_site(certificate) as secure,
        Cluster(COLOUR, "--allow-private-image-urls", env=env) as trusting,
    ):
        url = f"{secure.url}/a"
        assert_refused(cluster.post(CHAT, chat(url)), 400, "certificate")
        misnamed = url.replace("127.0.0.1", "localhost")
        assert_refused(trusting.post(CHAT, chat(misnamed)), 400, "certificate")
        assert secure.requests == []
        for given in url, f"{site.url}/to/{url}":
            assert text(trusting.call(CHAT, chat(given))) == LOOK.answer


def test_redirects_are_followed_up_to_the_limit(cluster, site):
    assert text(cluster.call(CHAT, chat(f"{site.url}/to//to/{site.url}/a"))) == LOOK.answer
    reply = cluster.post(CHAT, chat(f"{site.url}/to//to//to//a"))
    assert_refused(reply, 400, "--max-image-redirects (2)")


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/missing", 400, "content[1].image_url.url could not be fetched: its server answered"),
        ("/short", 400, "could not be fetched"),
        ("/page", 400, "image 2: HTML is not supported"),
        ("/empty", 400, "image 2: its 0 bytes"),
        ("/large", 413, "--max-image-bytes (50000)"),
        ("/unmeasured", 413, "--max-image-bytes (50000)"),
    ],
)
def test_a_bad_download_is_named_and_not_quoted(cluster, site, path, status, words):
    reply = cluster.post(CHAT, chat(f"{site.url}/a", site.url + path))
    assert_refused(reply, status, words)
    assert "secret" not in reply.text
    wait_until_idle(cluster)


def test_a_requests_downloads_count_as_its_body(cluster, site):
    many = [f"{site.url}/a"] * (100_000 // len(FILES["/a"]) + 1)
    assert_refused(cluster.post(CHAT, chat(*many)), 413, "--max-body-bytes (100000)")


def test_a_bad_request_fetches_nothing(cluster, site):
    assert_refused(cluster.post(CHAT, chat(f"{site.url}/a", top_p=7)), 400, "top_p")
    assert_refused(cluster.post(CHAT, chat(f"{site.url}/a\0.png")), 400, "must be an http(s) URL")
    assert site.requests == []


def test_files_are_never_read(cluster, site, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(FILES["/a"])
    for url in str(path), path.as_uri():
        assert_refused(cluster.post(CHAT, chat(url)), 400, "file: URLs are never read")
    reply = cluster.post(CHAT, chat(f"{site.url}/to/{path.as_uri()}"))
    assert_refused(reply, 400, "after a redirect", "only http and https")


def test_the_list_of_hosts_holds_at_every_redirect(cluster, site):
    named = f"http://localhost:{site.server_port}/a"
    for url in named, named.replace("//", "//127.0.0.1@"), f"{site.url}/to/{named}":
        assert_refused(cluster.post(CHAT, chat(url)), 400, "--allowed-media-domains")
    assert "/a" not in site.requests


def test_slow_servers_hold_up_no_other_request(cluster, site):
    with ThreadPoolExecutor() as clients:
        slow = [clients.submit(cluster.call, CHAT, chat(f"{site.url}/held")) for _ in range(3)]
        wait_until(lambda: len(site.requests) == 3, "the fetches")
        assert answer(cluster, LOOK) == text(cluster.call(CHAT, chat(f"{site.url}/a")))
        site.release.set()
        assert [text(reply.result()) for reply in slow] == [LOOK.answer] * 3


def test_a_client_that_leaves_ends_its_fetch(cluster, site):
    with send_unread(cluster, chat(f"{site.url}/held")):
        wait_until(lambda: site.requests, "the fetch")
    wait_until_idle(cluster)


def test_a_fetch_does_not_outlast_the_shutdown_timeout(site):
    flags = ["--image-fetch-timeout", PATIENCE, "--shutdown-timeout", 0]
    with Cluster(COLOUR, *ALLOWED, *flags) as cluster, ThreadPoolExecutor() as clients:
        reply = clients.submit(cluster.post, CHAT, chat(f"{site.url}/held"))
        wait_until(lambda: site.requests, "the fetch")
        cluster.stop()
        assert_refused(reply.result(), 503, "shutting down")


def test_a_slow_server_is_given_up(serve, site):
    cluster = serve(COLOUR, *ALLOWED, "--image-fetch-timeout", 0.5)
    reply = cluster.post(CHAT, chat(f"{site.url}/held"))
    assert_refused(reply, 400, "--image-fetch-timeout")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_by_default_loopback_is_refused_however_it_is_spelt(serve, site, host):
    reply = serve(COLOUR).post(CHAT, chat(f"http://{host}:{site.server_port}/a"))
    assert_refused(reply, 400, "loopback address", "--allow-private-image-urls")
    assert site.requests == []


def test_fetching_can_be_turned_off(serve, site):
    cluster = serve(COLOUR, *ALLOWED, "--no-enable-image-urls")
    assert_refused(cluster.post(CHAT, chat(f"{site.url}/a")), 400, "fetches none")
    assert site.requests == []
