"""What pictures cost, with the encoder and the worker on one card."""

from collections.abc import Iterator
from functools import partial

from bench.figures import Figure
from bench.models import COMMAND_A, QWEN_9B
from bench.run import Row, Run, Server
from bench.traffic import Report, load, picture_flags, replay, text_chats, workload
from cluster import Process, wait_until

ONE_TILE, FIVE_TILES, A4_AT_200_DPI = "512x512", "1024x768", "1654x2339"
REQUESTS_BY_CLIENTS = {1: 12, 16: 64}
VARIETIES = (3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 64)
FLOW_SECONDS, FLOW_PICTURES = 8, 512
SMALL_TILES, SMALL_CHUNK = 2, 512
SMALL_STEPS = (
    f"--max-batch-patches={SMALL_TILES * 1024}",
    f"--max-num-batched-tokens={SMALL_CHUNK}",
)


def stages(report: Report) -> str:
    return "mean ms: " + ", ".join(f"{name} {ms:.1f}" for name, ms in report["stage_ms"].items())


def matching_variety(run: Run, tokens: int, experts: float) -> tuple[int, float]:
    """How many distinct words make a prompt touch about as many experts, and how many it does.

    With dummy weights a picture's rows are alike and touch fewer experts than varied text. Such a
    text is slower to prefill, and would hide some of what the picture costs.
    """
    touched = {
        variety: replay(run.cluster, text_chats(run.cluster, 2, tokens, 1, variety))["experts"]
        for variety in VARIETIES
    }
    return min(touched.items(), key=lambda item: abs(item[1] - experts))


def added_time(size: str, limits: dict[int, float], run: Run) -> Iterator[Figure]:
    load(run.cluster, *picture_flags(size, 4, 4, 2))
    prefill = load(run.cluster, *picture_flags(size, 1, 4, 1))
    tokens = round(prefill["mean_input_tokens"])
    variety, experts = matching_variety(run, tokens, prefill["experts"])
    routing = (
        f"a prefill step touches {prefill['experts']:.0f} experts, and the text's {experts:.0f}"
    )
    for clients, requests in REQUESTS_BY_CLIENTS.items():
        report = load(run.cluster, *picture_flags(size, clients, run.size(requests), 16))
        chats = text_chats(run.cluster, run.size(requests), tokens, 16, variety)
        ms, base = report["ttft_ms"]["p50"], replay(run.cluster, chats, clients)["ttft_ms"]["p50"]
        note = f"medians: {ms:.1f} ms for {workload(report)}; {base:.1f} for as much text of "
        note += f"{variety} words; alone, {routing}; {report['tiles_a_batch']:.1f} tiles a batch; "
        name = f"added to the first token, {clients} at once"
        yield Figure(name, ms - base, "ms", note + stages(report), most=limits.get(clients))


def text_among_pictures(run: Run) -> Report:
    """A text stream's report, while 16 clients send five tiles each."""
    tiles = "tessera_encoder_tiles_total"
    before = run.cluster.metrics()[tiles]
    flags = [*picture_flags(FIVE_TILES, 16, FLOW_PICTURES, 16), "--num-warmups", 0]
    if run.rehearsal:
        flags += ["--distinct-images", 2, "--duration", 60]
    with Process("tessera-loadtest", run.cluster.url, *flags) as pictures:
        wait_until(lambda: run.cluster.metrics()[tiles] > before, "the pictures")
        text = ["--input-len", 8, "--max-tokens", 64, "--num-prompts", 1]
        report = load(run.cluster, *text, "--duration", run.size(FLOW_SECONDS))
        assert pictures.popen.poll() is None, "the pictures ran out before the text did"
    return report


def flow_figure(report: Report, more: str = "", limit: float | None = None) -> Figure:
    gaps = report["itl_ms"]
    note = f"median {gaps['p50']:.1f}, most {gaps['max']:.1f}; {workload(report)}, while 16 clients"
    note += f" sent {report['tiles']:.0f} tiles, {report['tiles_a_batch']:.1f} a batch{more}"
    return Figure("p99 between tokens", gaps["p99"], "ms", note, most=limit)


def flow(run: Run) -> Iterator[Figure]:
    yield flow_figure(text_among_pictures(run))


def bounded_flow(run: Run) -> Iterator[Figure]:
    """A token waits for its own step, which holds a chunk, and for one batch of tiles."""
    load(run.cluster, *picture_flags(FIVE_TILES, 2, 2, 2))
    chunk = replay(run.cluster, text_chats(run.cluster, 5, SMALL_CHUNK, 1))["ttft_ms"]["p50"]
    tile = load(run.cluster, *picture_flags(ONE_TILE, 1, 5, 1))["stage_ms"]["encode"]
    more = f"; with {' '.join(SMALL_STEPS)}, a chunk takes {chunk:.1f} ms and a tile {tile:.1f}"
    yield flow_figure(text_among_pictures(run), more, chunk + SMALL_TILES * tile)


def pages(run: Run) -> Iterator[Figure]:
    load(run.cluster, *picture_flags(A4_AT_200_DPI, 1, 1, 2))
    report = load(run.cluster, *picture_flags(A4_AT_200_DPI, 16, run.size(32), 64))
    note = f"A4 at 200 dpi from 16 clients; {workload(report)}"
    yield Figure("pages", report["request_throughput"], "a second", note)
    for role, pool in report["pools"].items():
        yield Figure(f"{role} busy", 100 * pool["busy"], "%", "the two share the card")


ROWS = [
    Row("pictures/one-tile", partial(added_time, ONE_TILE, {1: 10, 16: 60}), Server(COMMAND_A)),
    Row(
        "pictures/five-tiles", partial(added_time, FIVE_TILES, {1: 30, 16: 200}), Server(COMMAND_A)
    ),
    Row("flow/default", flow, Server(COMMAND_A)),
    Row("flow/small-steps", bounded_flow, Server(COMMAND_A, SMALL_STEPS)),
    Row("pages/qwen3.5-9b", pages, Server(QWEN_9B)),
    Row(
        "unbatched/one-tile",
        partial(added_time, ONE_TILE, {}),
        Server(COMMAND_A, ("--no-enable-cross-request-batching",)),
        extra=True,
    ),
]
