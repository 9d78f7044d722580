"""A sandbox's `customExtensionParams`. They are kept as JSON text, and mean nothing to aenv."""

import json
from typing import Any

from aenv.config import KIB
from aenv.errors import InvalidRequest

MAX_SIZE = 64 * KIB
MAX_DEPTH = 32


def encode(params: dict[str, Any]) -> str:
    try:
        text = json.dumps(params, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except ValueError:
        raise InvalidRequest("customExtensionParams hold a number that JSON cannot") from None
    if len(text.encode()) > MAX_SIZE or _depth(params) > MAX_DEPTH:
        limit = f"{MAX_SIZE} bytes and {MAX_DEPTH} levels"
        raise InvalidRequest(f"customExtensionParams are over their limit of {limit}")
    return text


def patched(text: str, patch: dict[str, Any]) -> str:
    return encode(_merge(json.loads(text), patch))


def _merge(old: object, patch: dict[str, Any]) -> dict[str, Any]:
    """As RFC 7386 has it: null removes a key, objects merge, and all else replaces."""
    merged = dict(old) if isinstance(old, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge(merged.get(key), value) if isinstance(value, dict) else value
    return merged


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
