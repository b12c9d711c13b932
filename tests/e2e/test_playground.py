"""The playground, in headless Chromium."""

import base64
import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from api_tools import CHAT, COLOUR, COUNT, LOOK, RED_BLUE, wait_until_idle
from cluster import PATIENCE, Cluster
from colour_task import QUESTION, Picture

CHROMIUM = shutil.which("chromium")
KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b></script>"
HAND_OVER = """([kind, name, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name));
  const options = {bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files};
  const Event = kind === "paste" ? ClipboardEvent : DragEvent;
  document.querySelector("#text").dispatchEvent(new Event(kind, options));
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def cluster(serve):
    return serve(COLOUR, "--api-key", KEY, "--served-model-name", MARKUP)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(
            executable_path=CHROMIUM,
            args=[offline, "--no-proxy-server"],
            timeout=PATIENCE * 1000,
        )


@pytest.fixture
def keyless(browser, cluster):
    """The page, which may throw nothing, break no policy and ask no other server."""
    page = browser.new_page()
    page.set_default_timeout(PATIENCE * 1000)
    faults, urls = [], []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(cluster.url)
    yield page
    page.close()
    assert not [fault for fault in faults if "Failed to load resource" not in str(fault)]
    assert all(url.startswith((f"{cluster.url}/", "data:")) for url in urls)


@pytest.fixture
def page(keyless):
    keyless.get_by_label("API key").fill(KEY)
    keyless.get_by_label("Temperature").fill("0")
    return keyless


def hand_over(page, kind, file, name="picture"):
    page.evaluate(HAND_OVER, [kind, name, base64.b64encode(file).decode()])


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def answer_with(page, *events):
    body = "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=body), times=1)


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def test_the_pools_appear_once_the_key_is_entered(keyless, cluster):
    expect(keyless.locator("#health")).to_have_text("healthy")
    expect(keyless.locator("#workers")).to_have_text("Needs the API key")
    say(keyless, "hello")
    expect(keyless.get_by_role("alert")).to_contain_text("API key")
    expect(keyless.get_by_label("Message")).to_have_value("hello")
    keyless.get_by_label("API key").fill(KEY)
    expect(keyless.locator("#model")).to_have_text(MARKUP)
    expect(keyless.locator("#workers")).to_contain_text("worker-0ready")
    cluster.call("/v1/cluster/drain", {"id": "encoder-0"})
    expect(keyless.locator("#encoders")).to_contain_text("encoder-0drained")
    expect(keyless.locator("#health")).to_contain_text("degraded")
    cluster.call("/v1/cluster/resume", {"id": "encoder-0"})
    expect(keyless.locator("#health")).to_have_text("healthy")


def test_a_picture_is_shown_with_its_grid_answered_and_then_cached(page):
    hand_over(page, "drop", Picture("red", "blue", (95, 31)).file(), "wide")
    expect(page.locator("figcaption")).to_have_text(
        "95×31 → 96×32 · 3×1 tiles + overview · 16 tokens"
    )
    cells = [cell.bounding_box() for cell in page.locator(".grid span").all()]
    picture = page.get_by_alt_text("wide").bounding_box()
    assert [round(3 * (c["x"] - picture["x"]) / picture["width"], 1) for c in cells] == [0, 1, 2]
    assert {cell["height"] for cell in cells} == {picture["height"]}
    page.get_by_label("Remove wide").click()

    for cached in ("0", r"[1-9]\d*"):
        hand_over(page, "paste", RED_BLUE.file())
        say(page, QUESTION)
        expect(page.locator(".timing")).to_contain_text(re.compile(rf"· {cached} of \d+ prompt"))
        expect(page.locator(".assistant .text")).to_have_text(LOOK.answer)
        expect(page.locator(".timing tr", has_text="Prefill")).to_contain_text(
            re.compile(r"\d m?s")
        )
        expect(page.locator(".user figure")).to_have_count(1)
        page.get_by_role("button", name="New chat").click()
    page.get_by_label("System prompt").fill("Look.")
    hand_over(page, "paste", RED_BLUE.file())
    say(page, QUESTION)
    expect(page.locator(".timing")).to_contain_text("5 tiles from the embedding cache")
    expect(page.locator("#prefix-hits")).to_have_text(re.compile(r"[1-9]\d*%"))


def test_a_reply_streams_and_can_be_stopped(page, cluster):
    def endlessly(route):
        body = {"messages": COUNT.messages(), "ignore_eos": True}
        route.continue_(post_data=route.request.post_data_json | body)

    page.route(f"**{CHAT}", endlessly)
    # Pressed from inside the page at the first text, however slow the machine is.
    page.evaluate("""() => new MutationObserver(() => {
      if (document.querySelector("[aria-busy] .text")?.textContent)
        document.querySelector("#stop").click();
    }).observe(document.querySelector("#log"), {childList: true, subtree: true})""")
    say(page, "count")
    expect(page.locator(".note")).to_have_text("Stopped.")
    assert page.locator(".assistant .text").text_content()[:3] in COUNT.answer
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    wait_until_idle(cluster)


def test_text_stays_text_and_reasoning_stays_apart(page):
    answer_with(page, delta(reasoning=f"hm {MARKUP}"), delta(content=MARKUP), "[DONE]")
    say(page, MARKUP)
    expect(page.locator(".assistant:not([aria-busy]) .text")).to_have_text(MARKUP)
    expect(page.locator(".reasoning p")).to_have_text(f"hm {MARKUP}")
    expect(page.locator(".user")).to_have_text(MARKUP)
    answer_with(page, delta(content="half"), {"error": {"message": MARKUP}})
    with page.expect_request(f"**{CHAT}") as second:
        say(page, "go on")
    expect(page.locator(".assistant .problem")).to_have_text(MARKUP)
    assert [m["content"] for m in second.value.post_data_json["messages"]] == [MARKUP] * 2 + [
        "go on"
    ]
    assert page.locator("body img, body b, body script").count() == 0


def test_a_bad_picture_is_named_and_its_turn_handed_back(page):
    page.locator("#files").set_input_files(
        {"name": "scan.pdf", "mimeType": "application/pdf", "buffer": b"%PDF-1.7\n" + bytes(64)}
    )
    expect(page.locator("figcaption")).to_contain_text("PDF")
    say(page, "what is it")
    expect(page.get_by_role("alert")).to_contain_text("PDF")
    expect(page.get_by_label("Message")).to_have_value("what is it")
    expect(page.locator("#attached figure")).to_have_count(1)
    expect(page.locator("article")).to_have_count(0)


def test_the_policy_forbids_markup_and_other_servers(browser, cluster):
    page = browser.new_page()
    page.goto(cluster.url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    with Cluster(COLOUR, "--allowed-origins", cluster.url) as other:
        ask = """(url) => fetch(url, {headers: {Authorization: "Bearer k"}})
                 .then((reply) => reply.headers.has("X-Request-Id"), () => "blocked")"""
        assert page.evaluate(ask, f"{other.url}/live") == "blocked"
        page.goto(f"{cluster.url}/version")  # the same origin, with no policy
        assert page.evaluate(ask, f"{other.url}/live") is True
        page.goto(f"{other.url}/version")
        assert page.evaluate(ask, f"{cluster.url}/live") == "blocked"
    page.close()
