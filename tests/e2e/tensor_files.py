"""safetensors files as numpy arrays. BF16 and FP8 come and go as their bits."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

Tensors = dict[str, Any]

TYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "F8_E4M3": "u1",
    "I32": "<i4",
    "I64": "<i8",
}
NAMES = {np.dtype(code): name for name, code in TYPES.items()}


def read_tensors(path: Path) -> Tensors:
    return parse_tensors(path.read_bytes())


def parse_tensors(file: bytes) -> Tensors:
    start = 8 + struct.unpack_from("<Q", file)[0]
    entries = json.loads(file[8:start])
    entries.pop("__metadata__", None)
    body = memoryview(file)[start:]
    return {
        name: np.frombuffer(body[slice(*e["data_offsets"])], TYPES[e["dtype"]]).reshape(e["shape"])
        for name, e in entries.items()
    }


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    body = bytearray()
    for name, values in tensors.items():
        offsets = [len(body), len(body) + values.nbytes]
        header[name] = {
            "dtype": NAMES[values.dtype],
            "shape": values.shape,
            "data_offsets": offsets,
        }
        body += values.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def widen(values: Any) -> Any:
    """As float32."""
    if values.dtype == np.uint16:
        return (values.astype("<u4") << 16).view("<f4")
    if values.dtype != np.uint8:
        return values.astype("<f4")
    exponent, fraction = (values >> 3 & 15).astype(int), values & 7
    size = np.ldexp((exponent > 0) + fraction / 8, np.maximum(exponent, 1) - 7)
    return np.where(values >> 7, -size, size).astype("<f4")
