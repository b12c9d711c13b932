"""Small byte-level BPE tokenizers and chat templates for the seeded checkpoints."""

import itertools
import string
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

WORDS = """red green blue yellow purple cyan white black none no picture see and then colours do you
from the a of to in is it this that on left right what"""
CAPITALS = "What Count Counting User Assistant The"
NUMBERS = range(132)

COMMAND_A_TEMPLATE = """\
{{- bos_token -}}
{%- if preamble or tools -%}
<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>{{ preamble }}
{%- if tools %}{{ tools | tojson }}{% endif -%}
<|END_OF_TURN_TOKEN|>
{%- endif -%}
{%- set speakers = {"system": "<|SYSTEM_TOKEN|>", "user": "<|USER_TOKEN|>",
                    "assistant": "<|CHATBOT_TOKEN|>"} -%}
{%- for turn in messages -%}
  {%- if turn.role not in speakers %}{{ raise_exception("unknown role " ~ turn.role) }}{% endif -%}
  <|START_OF_TURN_TOKEN|>{{ speakers[turn.role] }}
  {%- if turn.content is string -%}
    {{ turn.content }}
  {%- else -%}
    {%- for part in turn.content or [] -%}
      {{ "<|IMG_PATCH|>" if part.type == "image" else part.text }}
    {%- endfor -%}
  {%- endif -%}
  <|END_OF_TURN_TOKEN|>
{%- endfor -%}
{%- if add_generation_prompt %}<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>{% endif -%}
"""

# Reads lists of parts only, as some published SmolVLM templates do.
SMOLVLM_TEMPLATE = """\
{{- bos_token -}}
{%- for turn in messages -%}
  {{ turn.role | capitalize ~ ">\\n" }}
  {%- for part in turn.content -%}
    {{ "<image>" if part.type == "image" else part.text }}
  {%- endfor -%}
  {{ eos_token ~ "\\n" }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ "Assistant>\\n" }}{% endif -%}
"""

# Reads strings only, as text models' templates do.
LLAMA_TEMPLATE = """\
{{- bos_token -}}
{%- for turn in messages -%}
  {{ "<|turn|>" + turn.role + ": " + turn.content | trim + eos_token }}
{%- endfor -%}
{%- if add_generation_prompt %}<|turn|>assistant:{% endif -%}
"""

# Reads strings and parts. The two families differ in PICTURE, and in what goes BETWEEN parts.
CHATML_TEMPLATE = """\
{%- for turn in messages -%}
  {%- set found = namespace(parts=[turn.content] if turn.content is string else []) -%}
  {%- for part in ([] if turn.content is string else turn.content or []) -%}
    {%- set found.parts = found.parts + [PICTURE if part.type == "image" else part.text] -%}
  {%- endfor -%}
  {{ "<|im_start|>" ~ turn.role ~ "\\n" ~ found.parts | join(BETWEEN) ~ "<|im_end|>\\n" }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif -%}
"""
QWEN_TEMPLATE = CHATML_TEMPLATE.replace("BETWEEN", '""').replace(
    "PICTURE", '"<|vision_start|><|image_pad|><|vision_end|>"'
)
MINICPM_TEMPLATE = CHATML_TEMPLATE.replace("BETWEEN", '"\\n"').replace("PICTURE", '"<|image_pad|>"')
CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PADS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
MINICPM_MARKERS = {
    f"{name}_{side}_token": f"<{slash}{name}>"
    for name in ("image", "slice", "image_id")
    for side, slash in (("start", ""), ("end", "/"))
}


def build(
    specials: list[str], size: int | None, adds_bos: bool, words: str = "", **named: Any
) -> PreTrainedTokenizerFast:
    """`specials` starts with padding, BOS and EOS. Made-up words fill the vocabulary to `size`."""
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    spaced = [f"Ġ{word}" for word in [*WORDS.split(), *NUMBERS]]
    # Merging only from a word's first letter makes each listed word exactly one token.
    for word in ["ĊĊ", *f"{CAPITALS} {words}".split(), *spaced]:
        for end in range(2, len(word) + 1):
            if word[:end] not in pieces:
                pieces.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    fillers = ("Ġz" + "".join(s) for s in itertools.product(string.ascii_lowercase, repeat=4))
    pieces += itertools.islice(fillers, size - len(pieces) if size else -len(pieces) % 8)

    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    pad, bos, eos = specials[:3]
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, 1)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, bos_token=bos, eos_token=eos, **named
    )


def command_a_tokenizer(size: int | None = None) -> PreTrainedTokenizerFast:
    picture = {
        "boi_token": "<|START_OF_IMG|>",
        "eoi_token": "<|END_OF_IMG|>",
        "image_token": "<|IMG_PATCH|>",
        "img_line_break_token": "<|IMG_LINE_BREAK|>",
    }
    turns = [
        f"<|{n}_TOKEN|>" for n in ("END_OF_TURN", "START_OF_TURN", "SYSTEM", "USER", "CHATBOT")
    ]
    specials = ["<PAD>", "<BOS_TOKEN>", *turns, *picture.values()]
    return build(specials, size, adds_bos=True, extra_special_tokens=picture)


def smolvlm_tokenizer(size: int | None = None) -> PreTrainedTokenizerFast:
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    picture = ["<fake_token_around_image>", "<image>", "<global-img>", *cells]
    return build(["<pad>", "<|im_start|>", "<end_of_utterance>", *picture], size, adds_bos=False)


def llama_tokenizer(size: int | None = None) -> PreTrainedTokenizerFast:
    specials = ["<pad>", "<s>", "</s>", "<|turn|>"]
    return build(specials, size, adds_bos=True, chat_template=LLAMA_TEMPLATE)


def qwen_tokenizer(size: int | None = None) -> PreTrainedTokenizerFast:
    specials = [*CHATML_TOKENS, "<|vision_start|>", "<|vision_end|>", *PADS.values()]
    return build(specials, size, adds_bos=False, words="user assistant")


def minicpm_tokenizer(size: int | None = None) -> PreTrainedTokenizerFast:
    picture = PADS | MINICPM_MARKERS
    specials = [*CHATML_TOKENS, *picture.values()]
    return build(
        specials, size, adds_bos=False, words="user assistant", extra_special_tokens=picture
    )
