"""Every module here lists its rows in ROWS."""

import importlib
import pkgutil

from bench.run import Row

FIRST = ["ceilings", "tower", "text"]  # they need no checkpoint, or one that is soon written
NAMES = FIRST + [m.name for m in pkgutil.iter_modules(__path__) if m.name not in FIRST]
ROWS: list[Row] = [
    row for name in NAMES for row in importlib.import_module(f"{__name__}.{name}").ROWS
]
