"""The CPU backend against transformers, on the same files and threads."""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from bench.figures import Figure
from bench.models import QWEN_08B_FILES
from bench.run import Row, Run, Server
from bench.traffic import replay, text_chats, workload

THREADS = min(len(os.sched_getaffinity(0)), 8)
PROMPT, OUT, RUNS = 256, 8, 3


def processor() -> str:
    """Prefill depends most on whether it has AMX."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {name.strip(): value.strip() for name, _, value in lines}
    has_amx = "amx_bf16" in facts.get("flags", "")
    return f"{facts.get('model name', 'a CPU')} with{'' if has_amx else 'out'} AMX"


def generate(model: Any, tokens: int) -> tuple[float, float]:
    """The ms to the first token, and the median for each later one."""
    ids, cache, times = torch.randint(16, 256, (1, tokens)), None, []
    for _ in range(OUT):
        start = time.perf_counter()
        output = model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values
        times.append((time.perf_counter() - start) * 1e3)
    return times[0], statistics.median(times[1:])


def baseline(run: Run, dtype: torch.dtype) -> list[float]:
    folder = run.shelf.folder(QWEN_08B_FILES)
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    with torch.inference_mode():
        runs = [generate(model, run.size(PROMPT)) for _ in range(RUNS)]
    return [statistics.median(times) for times in zip(*runs, strict=True)]


def cpu(run: Run) -> Iterator[Figure]:
    with run.serve(Server(QWEN_08B_FILES, ("--device=cpu", f"--threads={THREADS}"))) as cluster:
        report = replay(cluster, text_chats(cluster, RUNS, run.size(PROMPT), OUT))
    threads = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    wide, narrow = baseline(run, torch.float32), baseline(run, torch.bfloat16)
    torch.set_num_threads(threads)
    for i, (name, key, gain) in enumerate(
        [("first token", "ttft_ms", 1), ("decode", "tpot_ms", 2)]
    ):
        ms = report[key]["p50"]
        note = f"{ms:.1f} ms against the better of {wide[i]:.1f} in float32 and {narrow[i]:.1f} in "
        note += f"bfloat16; {THREADS} threads of {processor()}, median of {workload(report)}"
        yield Figure(f"{name}, over transformers", min(wide[i], narrow[i]) / ms, "×", note, gain)


ROWS = [Row("cpu/qwen3.5-0.8b", cpu, models=(QWEN_08B_FILES,))]
