"""Fuzz targets for aenv's parsers. README.md says how to run them."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).parent
CORPUS = HERE / "corpus"
WORK = HERE.parent / "build" / "fuzz"
PYTHON_TARGETS = sorted(path.stem for path in HERE.glob("targets/[!_]*.py"))
C_TARGET = "agent_requests"
TARGETS = [C_TARGET, *PYTHON_TARGETS]


def load(target: str) -> Callable[[bytes], None]:
    check: Callable[[bytes], None] = import_module(f"fuzz.targets.{target}").check
    return check
