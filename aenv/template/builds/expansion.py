"""Has a step's variables expanded outside the node's process, which no recipe may hold up."""

import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence

from aenv.errors import HostError, InvalidRequest
from aenv.template.builds import expander
from aenv.vm.isolation.child_processes import Launcher


async def expand_words(
    launcher: Launcher, words: Sequence[str], env: Mapping[str, str], escape: str | None
) -> list[str]:
    """`escape` is given for a Dockerfile's words, which also lose their quotes."""
    if not escape and not any("$" in word for word in words):
        return list(words)
    with open(os.memfd_create("words"), "r+") as file:  # noqa: ASYNC230
        json.dump(expander.Request(list(words), env, escape), file)
        file.seek(0)
        command = sys.executable, "-P", "-m", expander.__name__
        child = await launcher.spawn(command, stdin=file.fileno())
        try:
            await child.ended.wait()
        finally:
            await child.kill()
        if child.returncode == -signal.SIGXCPU:
            raise InvalidRequest(
                f"expanding its variables took over {expander.MAX_CPU_SECONDS} s of CPU"
            )
        if child.returncode:
            last_words = child.output[-expander.MAX_MESSAGE_LENGTH :]
            raise HostError(f"the expander ended with status {child.returncode}: {last_words}")
        file.seek(0)
        answer: list[str] | str = json.load(file)
    if isinstance(answer, str):
        raise InvalidRequest(answer)
    return answer
