"""`aenv build-interpreter`. It gathers the files on the host, so the build needs no network."""

import compileall
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from py_compile import PycInvalidationMode
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.template.build import BuildOptions, build_dockerfile
from aenv.client.api import connect
from aenv.errors import HostError

NAME = "code-interpreter-v1"
MEMORY_MIB = 1024
SOURCE = Path(__file__).parents[2] / "template/interpreter"
READY_COMMAND = "curl -fsS http://127.0.0.1:49999/contexts"
# The Python and the platforms of the template `base`.
GUEST_PYTHON = "3.11"
GUEST_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(18, 37)))
GUEST_PACKAGES = f"/usr/local/lib/python{GUEST_PYTHON}/dist-packages"

# Scripts that name the host's Python, and half of all the files: tests, and stubs for completion.
_EXCLUDED = ("bin", "pandas/tests", "matplotlib/tests", "jedi/third_party")
# Large, and hardly ever imported.
_NOT_COMPILED = re.compile(r"/(tests?|fontTools|pygments/lexers)/")


def build_interpreter(
    name: options.TemplateNameOption = NAME,
    package: Annotated[
        list[str] | None, typer.Option(metavar="REQUIREMENT", help="One more; may be repeated.")
    ] = None,
    wheels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Take packages from here, not an index.")
    ] = None,
    cpus: options.CpusOption = None,
    memory: options.MemoryOption = None,
    no_cache: options.NoCacheOption = False,
) -> None:
    """Build the template that e2b_code_interpreter's run_code needs."""
    with connect() as client:
        client.call("GET", "/templates/aliases/base")  # Fail before the downloads, not after.
    with tempfile.TemporaryDirectory(prefix="aenv-interpreter-") as folder:
        dockerfile = _stage(Path(folder), package or [], wheels)
        sizes = {"cpuCount": cpus, "memoryMB": memory or MEMORY_MIB}
        wanted = BuildOptions(sizes, {"readyCmd": READY_COMMAND, "force": no_cache})
        build_dockerfile(dockerfile, Path(folder), name, wanted)


def _stage(folder: Path, more: Sequence[str], wheels: Path | None) -> Path:
    """Fill the folder as the context of a build, and return its Dockerfile."""
    packages = folder / "packages"
    print("Installing IPython, matplotlib and pandas for the guest", file=sys.stderr)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    command += ["--target", str(packages), "--requirement", str(SOURCE / "requirements.txt")]
    command += ["--only-binary=:all:", f"--python-version={GUEST_PYTHON}"]
    command += [f"--platform={platform}" for platform in GUEST_PLATFORMS]
    command += ["--no-index", "--find-links", str(wheels)] if wheels else []
    command += ["--disable-pip-version-check", "--no-warn-conflicts", "--", *more]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", umask=0o022)
    if done.returncode:
        raise HostError(f"pip cannot get the interpreter's packages:\n{done.stderr.strip()}")
    for name in _EXCLUDED:
        shutil.rmtree(packages / name, ignore_errors=True)

    if sys.version.startswith(f"{GUEST_PYTHON}."):  # Else the guest compiles what it imports.
        compileall.compile_dir(
            packages,
            ddir=GUEST_PACKAGES,
            rx=_NOT_COMPILED,
            quiet=2,
            invalidation_mode=PycInvalidationMode.CHECKED_HASH,  # The same bytes at every build.
        )
    shutil.copytree(SOURCE, folder / "server", ignore=shutil.ignore_patterns("__pycache__"))
    return folder / "server/Dockerfile"
