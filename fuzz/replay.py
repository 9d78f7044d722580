"""Run the corpus through its targets, without a fuzzer: python -m fuzz.replay [TARGET...]"""

import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz import C_TARGET, CORPUS, TARGETS, load
from fuzz.sanitized import compile_decoder


def replay(target: str) -> int:
    """Run a target's corpus, and return the number of inputs."""
    inputs = sorted((CORPUS / target).iterdir())
    if target == C_TARGET:
        with tempfile.TemporaryDirectory() as scratch:
            compile_decoder(program := Path(scratch, target), with_libfuzzer=False)
            # The search for leaks needs ptrace, which containers often withhold.
            subprocess.run([program, *inputs], check=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
        return len(inputs)
    check = load(target)
    for path in inputs:
        try:
            check(path.read_bytes())
        except Exception as error:
            error.add_note(f"The input is {path}")
            raise
    return len(inputs)


if __name__ == "__main__":
    for name in sys.argv[1:] or TARGETS:
        print(name, replay(name))
