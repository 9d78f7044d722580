"""Makes up Dockerfiles whose steps collide: the same few paths as files, folders and links."""

import random

from tests.dockerfiles.contexts import Case

PLACES = ("/x", "/x/", "/x/lib", "/y/z/", "/l", "/l/", "/home/app", ".", "rel", "../up/", "$V/")
SOURCES = (
    *("a.txt", "run.sh", "src", "src/", "src/.", "src/lib", "private", "empty", "docs", "links"),
    *("links/folder", "links/file", "*.txt", "[^a].*", "src/l*", "*/*.py", "none*", "?ocs/*"),
)
PACKED = ("packed/gzip.tgz", "packed/p*", "packed/text.gz")
COPY_FLAGS = (
    *("--chown=app", "--chown=5:6", "--chown=1000", "--chmod=750", "--chmod=go-rwx,u+X"),
    *("--exclude=*.py", "--exclude=**/*.txt", "--exclude=lib"),
)
IGNORED = ("**/deep", "*.md", "src/*.py", "!src/main.py", "**/util.*", "private/*", "b.txt")
COMMANDS = (
    *("mkdir -p /x/lib", "ln -s /y /l", "ln -s x/lib /l", "rm -rf /x", "chmod 700 /x"),
    *("echo $V $A > file", "ln /x/a.txt /x/b", "chown -R 9 /y", "chmod g+s . && chgrp staff ."),
    *("id > id", "env | sort > env", "find /x /y | sort > found"),
)


def generate(seed, number):
    rng = random.Random(f"{seed}/{number}")
    lines = ["FROM @busybox@ AS first", "COPY --chown=3:4 src /src", "COPY a.txt /a.txt"]
    lines += [_instruction(rng, is_first=True) for _ in range(2)]
    lines += [f"FROM {rng.choice(['first', '@busybox@', '@configured@'])}"]
    lines += [_instruction(rng, is_first=False) for _ in range(rng.randint(4, 7))]
    files = {".dockerignore": "\n".join(rng.sample(IGNORED, rng.randint(0, 3)))}
    return Case("\n".join(lines) + "\n", files=files, fails=None)


def _instruction(rng, is_first):
    kinds = ["COPY"] * 4 + ["ADD", "RUN", "RUN", "WORKDIR", "ENV", "ARG", "USER"]
    kind = rng.choice(kinds if is_first else [*kinds, "from", "from"])
    flags = {flag.partition("=")[0]: flag for flag in rng.sample(COPY_FLAGS, rng.randint(0, 2))}
    sources, place = rng.sample(SOURCES, rng.randint(1, 2)), rng.choice(PLACES)
    match kind:
        case "RUN":
            return f"RUN {'; '.join(rng.sample(COMMANDS, 3))}; true"
        case "WORKDIR":
            return f"WORKDIR {place}"
        case "ENV" | "ARG":
            return f"{kind} {rng.choice('VA')}={rng.choice(['/x', '${A:-/y}/v', '$V/w'])}"
        case "USER":
            return f"USER {rng.choice(['app', 'root', '7:50'])}"
        case "ADD":
            sources = [rng.choice(PACKED)]
        case "from":
            kind, sources = "COPY --from=first", [rng.choice(["src", "/s*/l*", "/x*", "a.txt"])]
    return " ".join([kind, *flags.values(), *sources, place])
