"""Search for inputs that break one target: python -m fuzz TARGET [LIBFUZZER OPTION...]"""

import os
import sys

from fuzz import C_TARGET, CORPUS, HERE, PYTHON_TARGETS, load
from fuzz.sanitized import compile_decoder

# Later options override these.
DEFAULTS = ["-max_total_time=120", "-max_len=16384", "-timeout=10", "-print_final_stats=1"]
# aenv relies on these to read hostile bytes, so their branches guide the search too.
INSTRUMENTED = ["aenv", "tarfile", "gzip", "multipart", "e2b_dockerfile_utils"]


def main() -> None:
    target, *options = sys.argv[1:] or [""]
    if target not in (targets := [C_TARGET, *PYTHON_TARGETS]):
        sys.exit(f"{__doc__}\nTargets: {' '.join(targets)}")
    work = HERE.parent / "build" / "fuzz" / target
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


main()
