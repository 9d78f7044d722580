"""Gives a result's structured form: `json` for a list or a dict, `data` for a DataFrame."""

import base64
import json
import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any

MAX_TABLE_CELLS = 1_000_000


def structure_of(value: Any) -> dict[str, object]:
    pandas = sys.modules.get("pandas")
    with suppress(TypeError, ValueError, OverflowError, RecursionError):
        if isinstance(value, dict | list):
            return {"json": json.loads(json.dumps(value, allow_nan=False))}
        if pandas and isinstance(value, pandas.DataFrame) and value.size <= MAX_TABLE_CELLS:
            return {"data": _columns(value)}
    return {}


def as_text(value: object) -> str:
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    try:
        return str(value)
    except Exception:
        return f"<a {type(value).__name__} that cannot be printed>"


def _columns(frame: Any) -> dict[str, list[object]]:
    """A name that occurs again gets a number, as from `read_csv`, so that no column is lost."""
    names, columns = set(map(str, frame.columns)), dict[str, list[object]]()
    for label, column in frame.items():
        if (name := str(label)) in columns:
            name = next(x for n in count(1) if (x := f"{label}.{n}") not in names | columns.keys())
        columns[name] = list(map(_plain, column.tolist()))
    return columns


def _plain(value: Any) -> object:
    """Give a cell as JSON holds it without loss. What JSON has no type for becomes text."""
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if value is None or isinstance(value, str | int):
        return value
    pandas, numpy = sys.modules["pandas"], sys.modules["numpy"]
    if isinstance(value, numpy.datetime64 | numpy.timedelta64):
        value = pandas.Series([value]).iloc[0]
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, numpy.ndarray):
        return _plain(value[()] if value.ndim == 0 else list(value))
    if isinstance(value, numpy.generic) and not isinstance(value.item(), numpy.generic):
        return _plain(value.item())
    if isinstance(value, Mapping):
        return {as_text(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value))
    return value.isoformat() if hasattr(value, "isoformat") else as_text(value)
