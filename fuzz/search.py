"""Run libFuzzer on one target, in this process: python -m fuzz.search TARGET [ITS OPTION...]"""

import os
import sys

from fuzz import C_TARGET, CORPUS, WORK, load
from fuzz.sanitized import compile_decoder

# Later options override these.
DEFAULTS = ["-max_len=16384", "-timeout=10", "-print_final_stats=1"]
# aenv relies on these to read hostile bytes, so their branches guide the search too.
INSTRUMENTED = ["aenv", "tarfile", "gzip", "multipart", "e2b_dockerfile_utils", "dns", "h11"]


def search(target: str, *options: str) -> None:
    work = WORK / target
    (work / "corpus").mkdir(parents=True, exist_ok=True)
    # libFuzzer adds to the first folder only.
    folders = [str(work / "corpus"), str(CORPUS / target)]
    arguments = [target, *DEFAULTS, f"-artifact_prefix={work}/", *options, *folders]
    if target == C_TARGET:
        compile_decoder(work / target, with_libfuzzer=True)
        os.execv(work / target, arguments)

    import atheris

    with atheris.instrument_imports(include=INSTRUMENTED):
        check = load(target)
    atheris.Setup(arguments, check)
    atheris.Fuzz()


if __name__ == "__main__":
    search(*sys.argv[1:])
