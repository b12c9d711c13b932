"""The decision API against transformers, and against upstream's own samples.

The samples and a Qwen3.5 tokenizer come from the folder in TESSERA_REFERENCE_DATA.
"""

import gzip
import json
import math
import shutil
import struct
import subprocess
import zlib

import numpy as np
import pytest
import transformers as hf

import decision_tools as tools
from cluster import BUILD, PATIENCE, Cluster, data_url
from decision_oracle import cua_expected, d3_expected
from text_sources import reference_files


@pytest.mark.parametrize("mode", ["noncausal_full_attention", "causal"])
def test_d3_gives_the_probabilities_of_transformers(mode, tmp_path):
    folder = tools.write_d3(tmp_path / "d3", attention_mode=mode)
    with Cluster(folder, "--max-model-len", 4096) as cluster:
        found = tools.errors(cluster, tools.d3_cases(), d3_expected(folder))
    print(found)
    assert max(found.values()) <= tools.LIMIT, found


@pytest.mark.parametrize("kind", ["text", "multimodal"])
def test_cua_gives_the_probabilities_of_transformers(kind, tmp_path):
    folder = tools.write_cua(tmp_path)
    with Cluster(folder / "base", "--lora", folder / kind) as cluster:
        found = tools.errors(cluster, tools.cua_cases(kind), cua_expected(folder, kind))
    print(found)
    assert max(found.values()) <= tools.LIMIT, found


def shared(pattern):
    found = reference_files(pattern)
    if not found:
        pytest.skip(f"needs {pattern} under TESSERA_REFERENCE_DATA")
    return found[0]


def samples(name):
    return [json.loads(line) for line in shared(name).read_text().splitlines()]


@pytest.fixture(scope="module")
def d3_lite(tmp_path_factory):
    """All but the weights. Opening it checks the published answer codes against the tokenizer."""
    folder = tmp_path_factory.mktemp("published") / "d3-lite"
    folder.mkdir()
    for name in "config.json", "preprocessor_config.json", "tokenizer_config.json":
        shutil.copyfile(shared(f"qwen3.5/0.8B/{name}"), folder / name)
    packed = shared("qwen3.5/tokenizer*.json.gz").read_bytes()
    (folder / "tokenizer.json").write_bytes(gzip.decompress(packed))
    codes = json.loads(shared("d3_answer_codes.json").read_text())
    (folder / "decision_config.json").write_text(json.dumps({"format_version": 1} | codes))
    return folder


def decide(folder, lines):
    done = subprocess.run(
        [BUILD / "tests" / "tools" / "router" / "decide", folder],
        input="".join(json.dumps(line) + "\n" for line in lines),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_upstreams_prompts_byte_for_byte(d3_lite):
    question = {"type": "choice", "instructions": "Which one?"}
    question["criteria"] = {"a": "first", "b": None}
    cases, url, pad = samples("d3_prompts*.jsonl"), data_url(tools.picture(640, 480)), 248056
    bodies = [
        json.dumps({"images": [url] * c["images"], "questions": {"q": question}}) for c in cases
    ]
    bodies = [f'{{"state": {c["state"]}, {body[1:]}' for c, body in zip(cases, bodies, strict=True)]
    rebuilt = "rebuilt" in shared("qwen3.5/tokenizer*.json.gz").name
    for case, ours in zip(cases, decide(d3_lite, [{"body": b} for b in bodies]), strict=True):
        assert ours["prompts"] == [case["text"].replace("<|image_pad|>", "<|image_pad|>" * 300)]
        wide = ours["tokens"][0]
        ids = [t for i, t in enumerate(wide) if t != pad or wide[i - 1] != pad]
        if not (rebuilt and "한국어" in case["text"]):  # its merges do not make all of the tokens
            assert len(ids) == case["n_ids"]
            assert zlib.crc32(struct.pack(f"<{len(ids)}i", *ids)) == case["ids_crc"]


def as_float32(answer):
    """The float32 probabilities that give the answer's once they are divided by their sum."""
    p = np.array(tools.probabilities(answer))
    known = slice(1, 2) if answer["type"] == "noul" else slice(None)
    for step in range(-4000, 4000):
        guess = (p * (1 + step * 1e-10)).astype(np.float32).astype(float)
        if np.array_equal((guess / math.fsum(guess))[known], p[known]):
            return guess.tolist()
    raise AssertionError(f"no float32 values give {answer}")


def test_upstreams_replies_to_the_last_bit_with_their_token_counts(d3_lite):
    cases = samples("d3_lite_goldens*.jsonl")
    lines = [
        {
            "body": json.dumps(case["request"]),
            "probabilities": [as_float32(a) for a in case["response"]["answers"].values()],
        }
        for case in cases
    ]
    for case, ours in zip(cases, decide(d3_lite, lines), strict=True):
        expected = json.dumps(case["response"], ensure_ascii=False, separators=(",", ":"))
        assert ours["reply"] == expected, case["id"]


def test_prompts_are_tokenized_as_autotokenizer_does(d3_lite):
    """Its pattern parts combining marks from their letters, and that of tokenizer.json does not."""
    states = ["हिन्दी में लिखा", "ภาษาไทยที่นี่", "ends in space \n ", "it's <think>", "e\u0301!"]
    bodies = [{"state": s, "questions": {"q": tools.choice(3, s)}} for s in states]
    tokenizer = hf.AutoTokenizer.from_pretrained(d3_lite)
    own = hf.PreTrainedTokenizerFast(tokenizer_file=str(d3_lite / "tokenizer.json"))
    prompts = [tools.d3_prompt(body, body["questions"]["q"]) for body in bodies]
    ours = [
        reply["tokens"][0] for reply in decide(d3_lite, [{"body": json.dumps(b)} for b in bodies])
    ]
    assert ours == tokenizer(prompts)["input_ids"] != own(prompts)["input_ids"]
