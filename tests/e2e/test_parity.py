"""The CPU backend against logprobs that transformers gave in float32."""

import json

import pytest

import parity
from cluster import DEVICE, FIXTURES, Cluster

pytestmark = pytest.mark.skipif(
    DEVICE != "cpu", reason="the limit is for float32; tests/reference/test_logits.py checks CUDA"
)


def stored(model):
    return json.loads((parity.STORED / f"{model}.json").read_text())


@pytest.mark.parametrize("model", parity.TINY_MODELS)
def test_logprobs_hold_wherever_a_chunk_ends(model):
    assert parity.check_tiny(model, stored(model)) <= parity.LIMIT


@pytest.mark.parametrize("model", ["tiny-command-a", "tiny-smolvlm"])
def test_a_swapped_picture_fails_the_check(model):
    chat = parity.tiny_chats(model, first="other.png")["one picture"]
    with Cluster(FIXTURES / model) as cluster:
        assert parity.logprob_error(cluster, chat, stored(model)["one picture"]) > 10 * parity.LIMIT
