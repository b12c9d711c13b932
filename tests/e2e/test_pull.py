"""`tessera pull`, and the pulling that `tessera serve` does, against a mock hub."""

import contextlib
import json
import random
import threading
from pathlib import Path

import pytest

from cluster import FIXTURES, PATIENCE, Cluster, Process, run, wait_until
from mock_hub import NAME, MockHub, checksum

WEIGHTS = random.Random(0).randbytes(300_000)
SETTINGS = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"",
    "generation_config.json": b"{}",
}
NEEDED = SETTINGS | {"model.safetensors": WEIGHTS}
UNNEEDED = {
    "README.md": b"# A model",
    "pytorch_model.bin": b"pickled",
    "model.onnx": b"graph",
    "consolidated.safetensors": b"the same weights again",
}


@pytest.fixture
def hub():
    with contextlib.closing(MockHub()) as hub:
        hub.publish(NEEDED | UNNEEDED)
        yield hub


@pytest.fixture
def env(hub, tmp_path):
    unset = dict.fromkeys(["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"], "")
    return unset | {"HF_HOME": tmp_path, "HF_ENDPOINT": hub.url + "/", "no_proxy": "*"}


@pytest.fixture
def repo(tmp_path):
    return tmp_path / "hub" / "models--owner--model"


def pull(env, *flags):
    done = run("tessera", "pull", NAME, *flags, env=env)
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())


def refusal(env, *args):
    done = run("tessera", "pull", *(args or [NAME]), env=env)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr.splitlines()[-1]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def leave_partial(repo, content):
    (repo / "blobs").mkdir(parents=True)
    (repo / "blobs" / f"{checksum('model.safetensors', WEIGHTS)}.incomplete").write_bytes(content)


def index_of(*shards):
    weight_map = {f"tensor.{i}": shard for i, shard in enumerate(shards)}
    return {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()}


def test_fills_the_standard_cache_with_only_what_serving_needs(hub, env, repo):
    snapshot = pull(env)
    assert snapshot == repo / "snapshots" / hub.refs["main"]
    assert (repo / "refs" / "main").read_text() == hub.refs["main"]
    assert contents(snapshot) == NEEDED
    assert contents(repo / "blobs") == {checksum(*file): file[1] for file in NEEDED.items()}
    for name, content in NEEDED.items():
        assert (snapshot / name).readlink() == Path("../../blobs", checksum(name, content))


def test_takes_the_shards_that_the_index_names(hub, env):
    shards = {"part 1.safetensors": WEIGHTS, "part#2.safetensors": WEIGHTS[::-1]}
    files = SETTINGS | shards | index_of(*shards, *shards)
    hub.publish(files | UNNEEDED)
    assert contents(pull(env)) == files


def test_a_new_commit_moves_the_branch_and_reuses_blobs(hub, env, repo):
    old = pull(env)
    changed = NEEDED | {"config.json": b"{}"}
    commit = hub.publish(changed)
    assert contents(pull(env)) == changed
    assert contents(old) == NEEDED
    assert (repo / "refs" / "main").read_text() == commit
    assert len(hub.downloads("model.safetensors")) == 1


def test_revisions(hub, env, repo):
    commit = hub.publish(NEEDED | {"config.json": b"{}"}, "refs/pr/7")
    assert pull(env, "--revision", commit).name == commit
    assert not (repo / "refs").exists()
    assert pull(env, "--revision", "refs/pr/7").name == commit
    assert (repo / "refs/refs/pr/7").read_text() == commit
    assert "no branch, tag or commit 'v9'" in refusal(env, NAME, "--revision", "v9")


def test_resumes_where_a_connection_broke(hub, env):
    hub.break_after = 120_000
    assert contents(pull(env)) == NEEDED
    ranges = [seen.range for seen in hub.downloads("model.safetensors")]
    assert ranges == [None, "bytes=120000-", "bytes=240000-"]


@pytest.mark.parametrize(
    ("partial", "resumes", "ranges"),
    [
        (WEIGHTS[:1000], True, ["bytes=1000-"]),
        (WEIGHTS[:1000], False, ["bytes=1000-"]),
        (WEIGHTS, True, []),
        (bytes(1000), True, ["bytes=1000-", None]),
        (WEIGHTS + b"x", True, [None]),
    ],
    ids=["good", "server starts over", "whole", "damaged", "too long"],
)
def test_what_an_earlier_pull_left(hub, env, repo, partial, resumes, ranges):
    leave_partial(repo, partial)
    hub.resumes = resumes
    assert contents(pull(env)) == NEEDED
    assert [seen.range for seen in hub.downloads("model.safetensors")] == ranges


def test_outlasts_a_short_outage_but_not_a_long_one(hub, env):
    hub.outages = 2
    assert contents(pull(env)) == NEEDED
    hub.outages = 100
    assert "HTTP status 503" in refusal(env)
    assert hub.outages == 95


@pytest.mark.parametrize("victim", ["model.safetensors", "tokenizer.json"])
def test_wrong_content_never_enters_the_cache(hub, env, repo, victim):
    hub.alter = lambda name, content: content[::-1] if name == victim else content
    assert f"{victim}: its checksum is" in refusal(env)
    assert not list(repo.glob(f"blobs/{checksum(victim, NEEDED[victim])}*"))
    assert not (repo / "snapshots").exists() and not (repo / "refs").exists()


def test_a_file_may_not_outgrow_its_listed_size(hub, env):
    hub.alter = lambda name, content: content + b" "
    assert "config.json: it is longer than the 23 bytes listed" in refusal(env)


def test_names_from_the_hub_cannot_leave_the_cache(hub, env, tmp_path):
    name = "../../../../escaped.safetensors"
    hub.publish(SETTINGS | {name: WEIGHTS} | index_of(name))
    assert "gives tensor.0 no plain file name" in refusal(env)
    hub.listed_checksums["tokenizer.json"] = "../../../escaped"
    assert "tokenizer.json: the hub lists no checksum" in refusal(env)
    hub.commits["../../../escaped"] = NEEDED
    hub.refs["main"] = "../../../escaped"
    assert "gave no commit" in refusal(env)
    assert not list(tmp_path.rglob("escaped*"))


@pytest.mark.parametrize("source", ["variable", "login"])
def test_the_token_goes_to_the_hub_alone(hub, env, tmp_path, source):
    hub.token = "secret"
    if source == "login":
        (tmp_path / "token").write_text("secret\n")
    else:
        env["HF_TOKEN"] = "secret"
    assert contents(pull(env)) == NEEDED
    seen = {(request.port, request.authorization) for request in hub.seen}
    assert seen == {(hub.port, "Bearer secret"), (hub.store_port, None)}


def test_says_what_to_do_about_a_model_it_cannot_have(hub, env):
    hub.token = "secret"
    assert "with the account that your token" in refusal(env | {"HF_TOKEN": "another"})
    hub.token = None
    assert "no such model" in refusal(env, "owner/typo")
    assert "not a Hugging Face name" in refusal(env, "a/b/c")
    hub.publish(SETTINGS | UNNEEDED)
    assert "it has no model.safetensors" in refusal(env)
    hub.publish(NEEDED)
    hub.token = "secret"  # with the small files cached, only a masked checksum shows the gate
    assert f"gated: ask for access at {hub.url}/{NAME}, then set HF_TOKEN" in refusal(env)
    hub.close()
    assert f"cannot reach {hub.url}" in refusal(env)


def test_offline_uses_the_cache_or_fails(hub, env):
    offline = env | {"HF_HUB_OFFLINE": "True"}
    assert "not in the Hugging Face cache, and HF_HUB_OFFLINE is set" in refusal(offline)
    assert hub.seen == []
    snapshot = pull(env)
    hub.seen.clear()
    assert pull(offline) == snapshot
    (snapshot / "model.safetensors").unlink()
    assert "lacks the weights" in refusal(offline)
    assert hub.seen == []


def test_concurrent_pulls_download_a_file_once(hub, env, repo):
    release = threading.Event()

    def hold_the_weights(name, content):
        if name == "model.safetensors":
            release.wait(PATIENCE)
        return content

    hub.alter = hold_the_weights
    with Process("tessera", "pull", NAME, env=env) as first:
        first.wait_for_log("fetching model.safetensors")
        with Process("tessera", "pull", NAME, env=env) as second:
            second.wait_for_log("waiting for another process")
            release.set()
            assert (first.wait(), second.wait()) == (0, 0)
    assert contents(repo / "snapshots" / hub.refs["main"]) == NEEDED
    assert len(hub.downloads("model.safetensors")) == 1


def test_serve_pulls_only_what_it_lacks(hub, env):
    hub.publish(contents(FIXTURES / "tiny-llama"))
    with Cluster(NAME, "--load-format", "dummy", env=env):
        assert hub.downloads("model.safetensors") == []
    with Cluster(NAME, env=env):
        assert len(hub.downloads("model.safetensors")) == 1
    hub.seen.clear()
    with Cluster(NAME, env=env) as cluster:
        assert cluster.call("/v1/models")["data"][0]["id"] == NAME
    assert hub.seen == []


def test_a_restarted_member_ignores_a_later_pull(hub, env):
    hub.publish(contents(FIXTURES / "tiny-llama"))
    with Cluster(NAME, env=env) as cluster:
        hub.publish(NEEDED)  # which no worker could load
        pull(env)
        old = cluster.members("worker")[0]["pid"]
        cluster.kill(old)
        wait_until(lambda: [m for m in cluster.members() if m["pid"] != old], "a new worker")
