"""The CPU backend against logprobs that transformers gave in float32."""

import itertools
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import parity
from api_tools import frozen
from cluster import DEVICE, FIXTURES, Cluster, wait_until

pytestmark = pytest.mark.skipif(
    DEVICE != "cpu", reason="the limit is for float32; tests/reference/test_logits.py checks CUDA"
)


def stored(model):
    return json.loads((parity.STORED / f"{model}.json").read_text())


@pytest.mark.parametrize("model", parity.TINY_MODELS)
def test_logprobs_hold_wherever_a_chunk_ends(model):
    assert parity.check_tiny(model, stored(model)) <= parity.LIMIT


def patient(model, *flags):
    """A cluster that does not give up on a frozen member."""
    return Cluster(FIXTURES / model, "--heartbeat-timeout", 600, *flags)


def check_together(cluster, model, names, role):
    """Holds a member still until every chat's work is waiting for it."""
    chats, expected = parity.tiny_chats(model), stored(model)
    work = len(names)
    if role == "encoder":
        bodies = [{"messages": chats[name].messages(with_files=True)} for name in names]
        work = sum(cluster.call("/tokenize", body)["tiles"] for body in bodies)

    def waiting():
        queued = cluster.metrics()["tessera_tile_queue_depth"] if role == "encoder" else 0
        return queued + cluster.members(role)[0]["running"]

    with ThreadPoolExecutor(len(names)) as pool, frozen(cluster.members(role)[0]["pid"]):
        errors = pool.map(lambda n: parity.logprob_error(cluster, chats[n], expected[n]), names)
        wait_until(lambda: waiting() == work, f"the work to reach the {role}")
    assert max(errors) <= parity.LIMIT


@pytest.mark.parametrize("caching", ["--no-enable-prefix-caching", "--enable-prefix-caching"])
@pytest.mark.parametrize("model", parity.HYBRID_MODELS)
def test_preemption_rebuilds_the_recurrent_state_and_the_positions(model, caching):
    with patient(model, caching, "--num-gpu-blocks-override", 19, "--max-num-seqs", 16) as cluster:
        # With pictures alone, whichever is preempted has one.
        names = 8 * ["one picture"] + ["large picture", "two pictures"]
        # Whether pages run out depends on when rows arrive, so one round may have no preemption.
        for _ in range(20):
            check_together(cluster, model, names, "worker")
            if preempted := cluster.metrics()["tessera_num_preemptions_total"]:
                break
        assert preempted


@pytest.mark.parametrize("model", parity.HYBRID_MODELS)
def test_a_new_request_starts_afresh_in_a_used_recurrent_slot(model):
    with patient(model, "--max-num-seqs", 1) as cluster:
        names = ["large picture", "short text", "one picture", "three turns", "short text"]
        check_together(cluster, model, names, "worker")


@pytest.mark.parametrize("model", parity.HYBRID_MODELS)
def test_pictures_of_different_sizes_and_requests_share_a_pass(model):
    with patient(model) as cluster:
        check_together(
            cluster, model, 2 * ["one picture", "large picture", "two pictures"], "encoder"
        )
        # No three of the requests are alike.
        assert re.search(r"tiles for( \S+){3}", cluster.log)


@pytest.mark.parametrize("model", parity.HYBRID_MODELS)
def test_tiles_larger_than_a_batch_run_among_small_ones(model):
    with patient(model, "--max-batch-patches", 150) as cluster:
        chat = parity.tiny_chats(model)["large picture"].messages(with_files=True)
        tokens = cluster.call("/tokenize", {"messages": chat})["tokens"]
        placeholder = tokens[stored(model)["large picture"]["picture_rows"][0]]
        rows = max(
            len(list(run)) for token, run in itertools.groupby(tokens) if token == placeholder
        )
        assert rows * (4 if "qwen" in model else 16) > 150
        check_together(
            cluster, model, ["large picture", "two pictures", *6 * ["one picture"]], "encoder"
        )


def test_a_checkpoint_marked_language_only_needs_no_encoder(tmp_path):
    folder = shutil.copytree(FIXTURES / "tiny-qwen3.5", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"language_model_only": True}))
    with Cluster(folder) as cluster:
        assert not cluster.members("encoder")
        assert parity.check(cluster, parity.text_chats(150), stored("tiny-qwen3.5")) <= parity.LIMIT
        request = parity.tiny_chats("tiny-qwen3.5")["one picture"].greedy_request(1)
        reply = cluster.post("/v1/chat/completions", request)
        assert reply.status == 400
        assert "text only" in reply.text


@pytest.mark.parametrize("model", [m for m in parity.TINY_MODELS if m != "tiny-llama"])
def test_a_swapped_picture_fails_the_check(model):
    chat = parity.tiny_chats(model, first="other.png")["one picture"]
    with Cluster(FIXTURES / model) as cluster:
        assert parity.logprob_error(cluster, chat, stored(model)["one picture"]) > 10 * parity.LIMIT
