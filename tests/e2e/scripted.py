"""Models that reason and call tools: one that says what a test tells it to, and one at random."""

import json
import random
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from api_tools import CHAT
from cluster import FIXTURES, Client
from stand_ins import Stage

END = "<|END_OF_TURN_TOKEN|>"
MARKERS = {
    "tags": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    "actions": [
        f"<|{end}_{what}|>" for what in ("THINKING", "TEXT", "ACTION") for end in ("START", "END")
    ],
}

Json = dict[str, Any]
Call = tuple[str, Json]


def teach(folder: Path, style: str, tokens: bool = True) -> None:
    """Gives a checkpoint the style's template, and its markers in place of the last merges."""
    shutil.copyfile(FIXTURES / "formats" / f"{style}.jinja", folder / "chat_template.jinja")
    file = json.loads((folder / "tokenizer.json").read_text())
    vocab, merges = file["model"]["vocab"], file["model"]["merges"]
    for marker in MARKERS[style] if tokens else []:
        vocab[marker] = vocab.pop("".join(merges.pop()))
        added = {"id": vocab[marker], "content": marker, "special": style == "actions"}
        file["added_tokens"].append(file["added_tokens"][0] | added)
    (folder / "tokenizer.json").write_text(json.dumps(file))


def random_model(folder: Path, style: str) -> Path:
    shutil.copytree(FIXTURES / "tiny-command-a", folder / style, copy_function=shutil.copyfile)
    teach(folder / style, style)
    return folder / style


def spell(style: str, reasoning: str | None, content: str = "", calls: Sequence[Call] = ()) -> str:
    """What a model writes for a message. Without reasoning, the prompt has closed it."""
    if style == "actions":
        text = "" if reasoning is None else f"{reasoning}<|END_THINKING|>"
        text += f"<|START_TEXT|>{content}<|END_TEXT|>" if content else ""
        actions = [
            {"tool_call_id": str(i), "tool_name": name, "parameters": arguments}
            for i, (name, arguments) in enumerate(calls)
        ]
        return text + (f"<|START_ACTION|>{json.dumps(actions)}<|END_ACTION|>" if calls else "")
    blocks = [content + "\n"] if content and calls else [content] if content else []
    for name, arguments in calls:
        lines = ["<tool_call>", f"<function={name}>"]
        for key, value in arguments.items():
            shown = json.dumps(value) if isinstance(value, dict | list) else str(value)
            lines += [f"<parameter={key}>", shown, "</parameter>"]
        blocks.append("\n".join([*lines, "</function>", "</tool_call>"]))
    return ("" if reasoning is None else f"{reasoning}\n</think>\n\n") + "\n".join(blocks)


def add_up(events: Iterable[Json]) -> list[Json]:
    """A stream's choices, in the form that a whole reply has them."""
    choices: list[Json] = []
    for piece in (choice for event in events for choice in event["choices"]):
        delta = dict(piece["delta"])
        if piece["index"] == len(choices):
            choices.append({"message": {"role": delta.pop("role"), "content": None}})
        choice, message = choices[piece["index"]], choices[piece["index"]]["message"]
        assert not choice.get("finish_reason"), "a piece came after the last"
        for call in delta.pop("tool_calls", []):
            calls = message.setdefault("tool_calls", [])
            if (index := call.pop("index")) == len(calls):
                calls.append(call)
            else:
                assert (call.keys(), call["function"].keys()) == ({"function"}, {"arguments"})
                calls[index]["function"]["arguments"] += call["function"]["arguments"]
        for key, text in delta.items():
            if text is not None:
                message[key] = (message.get(key) or "") + text
        joined = {"token_ids": choice.get("token_ids", []) + piece.get("token_ids", [])}
        choice |= {key: value for key, value in piece.items() if key != "delta"}
        choice |= joined if "token_ids" in piece else {}
    return choices


def both_ways(client: Client, body: Mapping[str, object]) -> list[Json]:
    """The choices of the whole reply, once the stream has been seen to add up to them."""
    whole: list[Json] = client.call(CHAT, body)["choices"]
    streamed = add_up(client.stream(CHAT, body))
    calls = [call for c in whole + streamed for call in c["message"].get("tool_calls", [])]
    assert len({call.pop("id") for call in calls}) == len(calls)
    assert streamed == whole
    return whole


def summary(choice: Json) -> tuple[str | None, str | None, list[Call]]:
    message = choice["message"]
    assert message.get("reasoning") == message.get("reasoning_content")
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message.get("reasoning"), message["content"], calls


class Scripted(Stage):
    """`with Scripted(style) as model`: a real router, whose worker answers from a script."""

    def __init__(self, style: str, *flags: object, tokens: bool = True) -> None:
        super().__init__()
        self.style = style
        teach(self.folder / "model", style, tokens)
        self.client = self.add_router("--served-model-name", "m", *flags)
        self.add("worker", "--script", self.folder / "script")
        self.add("encoder")

    def ids(self, text: str) -> list[int]:
        body = {"prompt": text, "add_special_tokens": False}
        return list(self.client.call("/tokenize", body)["tokens"])

    def says(self, *texts: str, cuts: random.Random | None = None) -> None:
        """Sets the answers, of which a request's seed picks one. `cuts` breaks tokens up."""
        scripts = []
        for text in texts:
            pieces = [text + END]
            if cuts:  # but for special tokens, whose spelling is not the same
                units = re.findall(r"<\|\w+\|>|.", pieces[0], re.DOTALL)
                pieces = "".join(unit + "\0" * (cuts.random() < 0.1) for unit in units).split("\0")
            scripts.append([token for piece in pieces for token in self.ids(piece)])
        (self.folder / "script").write_text(json.dumps(scripts))

    def prompt(self, **body: object) -> str:
        tokens = self.client.call("/tokenize", body)["tokens"]
        return str(self.client.call("/detokenize", {"tokens": tokens})["prompt"])
