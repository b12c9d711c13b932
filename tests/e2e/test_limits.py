"""At their defaults, the limits admit what is at them and refuse what is past them, by name, in a
router whose memory is capped far below what believing the input would take."""

import http.client
import io
import resource
import socket
import struct
import zlib

import pytest
from PIL import Image

from api_tools import CHAT, Router, assert_refused, multipart, request_head
from cluster import PATIENCE, Reply, data_url, program

MIB = 1 << 20
# h2o doubles its buffer by copying, so a body at the limit has three times that mapped at once.
HEADROOM = 600 * MIB
HELLO = b'{"prompt":"x","extra":%s}'


@pytest.fixture(scope="module")
def router():
    with Router("--preprocess-threads", 1) as router:
        router.call("/tokenize", {"prompt": "x"})
        # ASan keeps freed memory aside, and so needs more than any fair cap.
        if b"__asan_init" not in program("tessera-router").read_bytes():
            with open(f"/proc/{router.process.pid}/status") as status:
                at_rest = next(int(line.split()[1]) for line in status if "VmData" in line) << 10
            resource.prlimit(router.process.pid, resource.RLIMIT_DATA, (at_rest + HEADROOM,) * 2)
        yield router


def dot(kind, **options):
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, kind, **options)
    return file.getvalue()


def claiming(kind, width, height):
    """A file of one pixel whose header gives this size."""
    file = bytearray(dot(kind, lossless=True))
    if kind == "PNG":
        file[16:24] = struct.pack(">II", width, height)
        file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    elif kind == "JPEG":
        struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, height, width)
    elif kind == "GIF":
        struct.pack_into("<HH", file, 6, width, height)
    else:
        struct.pack_into("<I", file, 21, width - 1 | height - 1 << 14)
    return bytes(file)


def showing(*files):
    parts = [{"type": "image_url", "image_url": {"url": data_url(file)}} for file in files]
    return {"messages": [{"role": "user", "content": parts}]}


def test_the_body(router):
    assert router.post("/tokenize", (HELLO % b"0").ljust(128 * MIB)).status == 200
    for length in (128 * MIB + 1, 1 << 62):
        with socket.create_connection((router.host, router.port), PATIENCE) as connection:
            connection.sendall(request_head(CHAT, length))
            with http.client.HTTPResponse(connection) as response:
                response.begin()
                reply = Reply(response.status, response.headers, response.read())
        assert_refused(reply, 413, f"--max-body-bytes ({128 * MIB})")


def test_a_chunked_body_is_refused_once_it_is_too_long(router):
    connection = http.client.HTTPConnection(router.host, router.port, timeout=PATIENCE)
    connection.request("POST", CHAT, (bytes(MIB) for _ in range(1024)))
    with connection.getresponse() as response:
        assert (response.status, b"--max-body-bytes" in response.read()) == (413, True)


def test_a_head_that_never_ends(router):
    with socket.create_connection((router.host, router.port), PATIENCE) as connection:
        connection.sendall(b"GET /live HTTP/1.1\r\nCookie: ")
        with pytest.raises(ConnectionError):
            for _ in range(1024):
                connection.sendall(b"x" * MIB)


def test_an_images_bytes(router):
    file = dot("PNG").ljust(32 * MIB, b"\0")
    assert router.post("/tokenize", showing(file)).status == 200
    limit = f"--max-image-bytes ({32 * MIB})"
    assert_refused(router.post(CHAT, showing(file + b"\0")), 413, limit)
    assert_refused(router.post("/generate", *multipart(("files", file + b"\0"))), 413, limit)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_an_images_pixels(router, kind):
    assert router.post("/tokenize", showing(claiming(kind, 12000, 10000))).status == 200
    for size in ((12000, 10001), (16384, 16384) if kind == "WEBP" else (65000, 65000)):
        reply = router.post(CHAT, showing(claiming(kind, *size)))
        assert_refused(reply, 413, "{}x{}".format(*size), "--max-image-pixels")


def test_the_number_of_images(router):
    assert len(router.call("/tokenize", showing(*[dot("PNG")] * 256))["images"]) == 256
    for count in (257, 20_000):
        reply = router.post(CHAT, showing(*[dot("PNG")] * count))
        assert_refused(reply, 413, "--limit-mm-per-prompt (256)")


def test_json_depth(router):
    assert router.post("/tokenize", HELLO % (b"[" * 127 + b"]" * 127)).status == 200
    for depth in (128, 10_000_000):
        reply = router.post("/tokenize", HELLO % (b"[" * depth + b"]" * depth))
        assert_refused(reply, 413, "--max-json-depth (128)")


def test_json_values(router):
    def holding(count):
        return HELLO % (b"[" + b"{}," * (count - 4) + b"0]")

    assert router.post("/tokenize", holding(1_000_000)).status == 200
    for count in (1_000_001, 20_000_000):
        assert_refused(router.post("/tokenize", holding(count)), 413, "--max-json-values (1000000)")


@pytest.mark.parametrize("unit", ["7", " ", "word ", "é"])
def test_a_text_far_past_the_context(router, unit):
    body = b'{"messages": [{"role": "user", "content": "%s"}]}' % (unit.encode() * (12 * MIB))
    assert_refused(router.post(CHAT, body), 400, "maximum context length")
