"""A 1920x1080 JPEG from its bytes to tiles on one core, against Pillow and transformers."""

import io
import json
import statistics
from collections.abc import Iterator
from functools import partial

import torch
import transformers as hf
from PIL import Image

from bench.figures import Figure
from bench.models import COMMAND_A, QWEN_08B, Model
from bench.run import Row, Run, tool
from bench.traffic import photograph
from unpacking import tiles_of

RUNS = 11


def cutting(model: Model, run: Run) -> Iterator[Figure]:
    folder, jpeg, path = run.shelf.folder(model), photograph(1920, 1080), run.scratch / "photo.jpg"
    path.write_bytes(jpeg)
    messages = [{"role": "user", "content": [{"type": "image"}]}]
    request = {"messages": messages, "images": [str(path)], "runs": RUNS}
    done = tool("plan", folder, given=json.dumps(request).encode())
    ours = statistics.median(map(float, done.stderr.split()))

    processor, threads = hf.AutoProcessor.from_pretrained(folder), torch.get_num_threads()

    def process(**settings: bool) -> hf.BatchFeature:
        picture = Image.open(io.BytesIO(jpeg)).convert("RGB")
        return processor.image_processor(picture, return_tensors="pt", **settings)

    torch.set_num_threads(1)
    theirs = run.median_ms(process, RUNS)
    torch.set_num_threads(threads)
    tiles = tiles_of(processor, process(do_rescale=False, do_normalize=False))
    pixels = b"".join(tile.to(torch.uint8).numpy().tobytes() for tile in tiles)
    assert done.stdout.partition(b"\n")[2] == pixels, "the tiles differ from transformers'"
    note = f"{ours:.1f} ms against {theirs:.1f}, medians of {RUNS}; {len(jpeg) // 1000} KB, and "
    note += f"the same {len(pixels):,} bytes. The processor also normalises, as our encoder does"
    yield Figure("over Pillow and transformers", theirs / ours, "×", note, least=3)


ROWS = [
    Row(f"cutting/{model.name}", partial(cutting, model), models=(model,))
    for model in (COMMAND_A, QWEN_08B)
]
