"""Shows that the router's time and memory grow in proportion to a request.

Usage: PYTHONPATH=tests/e2e python3 loadtest/growth.py [MODEL]

Each kind of input goes to a fresh router at some size and at ten times that. It is read, templated
and tokenized, and its pictures are planned. Exits with 1 if either cost grew more than MOST times.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from cluster import FIXTURES, Client, Process, data_url

MOST = 20  # in proportion is 10, and a square is 100
NOISE = {"ms": 1.0, "MiB": 1.0}
REPEATS = 5
PICTURE = {
    "type": "image_url",
    "image_url": {"url": data_url((FIXTURES / "parity" / "small.png").read_bytes())},
}

Body = dict[str, object]


def saying(content: object, **fields: object) -> Body:
    return {"messages": [{"role": "user", "content": content}], **fields}


def turns(count: int) -> Body:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": f"turn {i}"} for i in range(count + 1)]}


def stopping_at(count: int) -> Body:
    return saying("hi", stop=["a" * 1000 + str(i) for i in range(count)])


# The route, the smaller size, and the body of a size.
KINDS: dict[str, tuple[str, int, Callable[[int], Body]]] = {
    "messages": ("/tokenize", 400, turns),
    "words": ("/tokenize", 10_000, lambda n: saying("a mosaic " * n)),
    "letters of one word": ("/tokenize", 50_000, lambda n: saying("a" * n)),
    "spaces": ("/tokenize", 50_000, lambda n: saying("a" + " " * n + "b")),
    "digits": ("/tokenize", 50_000, lambda n: saying("7" * n + "a")),
    "pictures": ("/tokenize", 25, lambda n: saying([PICTURE] * n)),
    "stop strings": ("/v1/chat/completions", 6, stopping_at),
}


def cpu_ms(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e6


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measure(model: object, path: str, body: Body) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--port", 0, "--preprocess-threads", 1, "--router", f"ipc://{folder}/router"]
        with Process("tessera-router", model, *flags) as router:
            client = Client(router.wait_for_log(r" at (http://\S+);")[1])
            client.call("/tokenize", saying("hi"))
            Path(f"/proc/{router.pid}/clear_refs").write_text("5")  # forgets the peak so far
            at_rest, times = peak_mib(router.pid), []
            for _ in range(REPEATS):
                before = cpu_ms(router.pid)
                reply = client.post(path, json.dumps(body).encode())
                times.append(cpu_ms(router.pid) - before)
                # With no worker, a chat is read whole and then turned away.
                assert reply.status == (200 if path == "/tokenize" else 503), reply.text
            return {"ms": min(times), "MiB": peak_mib(router.pid) - at_rest}


def main() -> int:
    model = sys.argv[1] if len(sys.argv) > 1 else FIXTURES / "colour"
    failed = False
    for kind, (path, size, body) in KINDS.items():
        small, large = (measure(model, path, body(n)) for n in (size, 10 * size))
        steep = any(not large[unit] <= MOST * max(small[unit], NOISE[unit]) for unit in NOISE)
        costs = "".join(f"{small[unit]:8.1f} -> {large[unit]:6.1f} {unit}" for unit in NOISE)
        print(f"{size:6} -> {10 * size:6} {kind:20}{costs}{'  TOO STEEP' * steep}")
        failed |= steep
    return failed


if __name__ == "__main__":
    sys.exit(main())
