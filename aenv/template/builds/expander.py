"""The process that expands the variables in a step's words.

The lexer's wildcards backtrack, so `${A#*a*a*a*a*b}` can take hours, and `${A//?/$A}` can take
gigabytes. Only a process can be held to limits on both.

Its standard input is a file with a `Request`, which it replaces with the words or an error.
"""

import json
import re
import resource
import sys
from collections.abc import Mapping
from typing import NamedTuple

from e2b_dockerfile_utils import ShellLex

MAX_CPU_SECONDS = 5
MAX_MEMORY = 256 << 20
MAX_RESULT_LENGTH = 1 << 20
MAX_MESSAGE_LENGTH = 1000

_REFERENCE = re.compile(r"\\\$|\$[A-Za-z_]\w*|\$\{(?:[^{}]|\{[^{}]*\})*\}", re.ASCII)


class Request(NamedTuple):
    words: list[str]
    env: Mapping[str, str]
    escape: str | None


def expand(word: str, env: Mapping[str, str], escape: str | None) -> str:
    """Expand variables as Docker does. Without `escape`, the rest of the word is left unchanged."""
    lexer = ShellLex(escape or "\\", env=env, skip_unset_env=False)
    if escape:
        return lexer.process_word(word)
    return _REFERENCE.sub(lambda found: lexer.process_word(found[0]), word)


def _answer(request: Request) -> list[str] | str:
    try:
        words = [expand(word, request.env, request.escape) for word in request.words]
    except ValueError as error:
        return str(error)[-MAX_MESSAGE_LENGTH:]  # The cause follows the word.
    except MemoryError:
        return f"expanding its variables took over {MAX_MEMORY >> 20} MiB of memory"
    if sum(map(len, words)) > MAX_RESULT_LENGTH:
        return f"its variables expand to over {MAX_RESULT_LENGTH} characters"
    return words


def main() -> None:
    with open(sys.stdin.fileno(), "r+") as file:
        request = Request(*json.load(file))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS + 1))
        answer = _answer(request)
        file.seek(0)
        file.truncate()
        json.dump(answer, file)


if __name__ == "__main__":
    main()
