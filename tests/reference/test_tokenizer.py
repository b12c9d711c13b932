"""The tokenizer against the `tokenizers` library, encoding and decoding."""

import gzip
import json
import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from cluster import FIXTURES, drive
from text_sources import CHECKPOINTS, awkward_text, cached_file, reference_files

DIGITS_FROM_THE_RIGHT = r"\d{1,3}(?=(?:\d{3})*\b)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
OTHER = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CASED_WORDS = f"{LEAD}{UPPER}*{LOWER}+{SUFFIX}?|{LEAD}{UPPER}+{LOWER}*{SUFFIX}?|{OTHER}"
LLAMA_WORDS = rf"{SUFFIX}|{LEAD}\p{{L}}+|{OTHER}"
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("</s>", special=True, normalized=True),
    AddedToken("<s>>", special=True),
    AddedToken("<left>", special=True, lstrip=True),
    AddedToken("<right>", special=True, rstrip=True),
    AddedToken("[both]", lstrip=True, rstrip=True, normalized=False),
    AddedToken("alone", single_word=True, normalized=False),
    AddedToken("cafe\u0301", normalized=True),
    AddedToken("two wörds", normalized=False),
    AddedToken("<é>", normalized=False),
]


def split(pattern, behavior="isolated", invert=False):
    return pre.Split(Regex(pattern), behavior, invert)


# name: the normalizer, the pre-tokenizer's steps, and the model's settings.
RECIPES = {
    "cohere": (None, [split(DIGITS_FROM_THE_RIGHT), split(CASED_WORDS), BYTES], {}),
    "cohere-class": (norm.NFC(), [pre.Digits(True), pre.ByteLevel(False)], {}),
    "llama-3": (None, [split(LLAMA_WORDS), BYTES], {"ignore_merges": True}),
    "inverted": (norm.NFKC(), [split(CASED_WORDS, "removed", True), BYTES], {}),
    "prefix-space": (norm.NFD(), [pre.Digits(False), pre.ByteLevel(True)], {}),
    "behaviors": (
        norm.NFKD(),
        [
            split(r"[.,\n]", "merged_with_previous"),
            split(r"\s", "merged_with_next"),
            split(r"\p{Lu}", "contiguous"),
            pre.Split("?!", "removed"),
            split(r"\b\w\w\b|\W$"),
            BYTES,
        ],
        {},
    ),
    "llama-2": (
        norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]),
        [],
        {"byte_fallback": True, "fuse_unk": True},
    ),
    "metaspace-first": (
        None,
        [pre.Metaspace(prepend_scheme="first", split=False)],
        {"byte_fallback": True},
    ),
    "metaspace-unknown": (None, [pre.Metaspace()], {"fuse_unk": True}),
}


def train(name):
    """Merges are learnt across word boundaries, so that every wrong cut changes the ids."""
    normalizer, steps, settings = RECIPES[name]
    byte_level = bool(steps) and isinstance(steps[-1], pre.ByteLevel)
    rng = random.Random(1)
    corpus = [awkward_text(rng, [], 6) for _ in range(6000)]
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizer
    learner.pre_tokenizer = BYTES if byte_level else pre.Metaspace(split=False)
    fallback = [f"<0x{byte:02X}>" for byte in range(256)] if "byte_fallback" in settings else []
    trainer = trainers.BpeTrainer(
        vocab_size=4000,
        special_tokens=["<unk>", *fallback],
        initial_alphabet=pre.ByteLevel.alphabet() if byte_level else [],
        limit_alphabet=256,
        show_progress=False,
    )
    learner.train_from_iterator(corpus, trainer)
    model = json.loads(learner.to_str())["model"]
    # Without some merges, a word in the vocabulary is out of reach unless merges are ignored.
    merges = [tuple(pair) for rank, pair in enumerate(model["merges"]) if rank % 20]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", **settings))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Sequence(steps) if steps else None
    pieces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = (
        decoders.ByteLevel() if byte_level else decoders.Sequence([*pieces, decoders.Strip(" ", 1)])
    )
    tokenizer.add_tokens(ADDED)
    around = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing("<s> $A </s>", None, around)]
    )
    return tokenizer.to_str()


def source_of(origin):
    if origin in RECIPES:
        return train(origin)
    if origin in CHECKPOINTS:
        return cached_file(origin, "tokenizer.json").read_text()
    data = origin.read_bytes()
    return (gzip.decompress(data) if origin.suffix == ".gz" else data).decode()


FILES = [path for path in reference_files("tokenizer*.json*") if "config" not in path.name]


@pytest.fixture(scope="module", params=[*RECIPES, *CHECKPOINTS, *FILES], ids=str)
def pair(request, tmp_path_factory):
    """The library's tokenizer, and a folder that holds the same file."""
    source = source_of(request.param)
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "tokenizer.json").write_text(source)
    return Tokenizer.from_str(source), folder


def texts(library, seed, count):
    rng = random.Random(seed)
    added = [token.content for token in library.get_added_tokens_decoder().values()]
    return [awkward_text(rng, added) for _ in range(count)]


def check_encoding(pair, inputs, add_special_tokens=False, from_user=False):
    library, folder = pair
    options = {"add_special_tokens": add_special_tokens, "from_user": from_user}
    ours = drive("text/tokenize", [{"text": text} | options for text in inputs], folder)
    library.encode_special_tokens = from_user
    for text, ids in zip(inputs, ours, strict=True):
        assert ids == library.encode(text, add_special_tokens=add_special_tokens).ids, ascii(text)


def test_awkward_text(pair):
    check_encoding(pair, texts(pair[0], 2, 4000))


def test_special_tokens_are_added(pair):
    check_encoding(pair, texts(pair[0], 3, 200), add_special_tokens=True)


def test_a_users_special_tokens_are_text(pair):
    check_encoding(pair, texts(pair[0], 4, 1000), from_user=True)


def test_long_runs(pair):
    units = ["a", "A", "7", " ", "\n", " \n", "語", "\u0323\u0301", "<", "ab"]
    check_encoding(pair, [unit * 1501 + end for unit in units for end in ("", "x")])


def test_decoding(pair):
    library, folder = pair
    library.encode_special_tokens = False
    rng = random.Random(5)
    lists = [library.encode(text).ids for text in texts(library, 6, 1000)]
    size = library.get_vocab_size()
    if library.model.byte_fallback:
        # Alone, or the library would take back characters that a stream has already sent.
        lists += [[token] for token in range(size + 5)]
    else:
        lists += [[token for token in ids if rng.random() < 0.8] for ids in lists]
        lists += [list(range(first, first + 50)) for first in range(0, size + 50, 50)]
        lists += [[rng.randrange(400) for _ in range(12)] for _ in range(1000)]
    requests = [{"ids": ids, "skip_special_tokens": rng.random() < 0.5} for ids in lists]
    special = {i for i, token in library.get_added_tokens_decoder().items() if token.special}
    for request, text in zip(requests, drive("text/tokenize", requests, folder), strict=True):
        # The library's own option overlooks a special token that the normalizer respells.
        skipped = special if request["skip_special_tokens"] else ()
        kept = [token for token in request["ids"] if token not in skipped]
        assert text == library.decode(kept, skip_special_tokens=False), request


@pytest.mark.parametrize("name", ["bytes", "pieces"])
def test_the_unit_tests_expect_what_the_library_gives(name):
    folder = FIXTURES / "text" / name
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    cases = json.loads((folder / "cases.json").read_text())
    for case in cases["encode"]:
        assert case["ids"] == library.encode(case["text"]).ids
    for case in cases["decode"]:
        assert case["text"] == library.decode(case["ids"], skip_special_tokens=False)
