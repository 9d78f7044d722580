"""Ways to run `aenv` as a user does."""

import fcntl
import json
import os
import re
import select
import subprocess
import termios
from typing import NamedTuple

from typer.testing import CliRunner

from aenv.cli import app
from aenv.errors import AenvError
from tests.support.harness import AENV, WAIT_TIMEOUT, eventually


class Result(NamedTuple):
    code: int
    out: str
    err: str


def invoke(*words, stdin=None):
    result = CliRunner().invoke(app, list(map(str, words)), input=stdin)
    if not isinstance(result.exception, AenvError | SystemExit | None):
        raise result.exception
    raised = str(result.exception) if isinstance(result.exception, AenvError) else ""
    return Result(result.exit_code, result.stdout, result.stderr + raised)


def aenv(*words, **options):
    done = invoke(*words, **options)
    assert done.code == 0, done.err
    return done.out.strip()


def as_json(*words, **options):
    return json.loads(aenv(*words, **options))


def error_of(*words, **options):
    done = invoke(*words, **options)
    assert done.code != 0, done.out
    return done.err


def spawn(*words):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*AENV, *words], **pipes)


class Terminal:
    def __init__(self, words, columns=120):
        self._keyboard, self._device = os.openpty()
        self.resize(columns, 30)
        self.shown = b""
        self._read_up_to = 0
        self._modes_before = termios.tcgetattr(self._device)
        environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [*AENV, *words],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._device),
            env=environment | {"TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    @property
    def is_as_before(self):
        return termios.tcgetattr(self._device) == self._modes_before

    def resize(self, columns, rows):
        termios.tcsetwinsize(self._keyboard, (rows, columns))

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def expect(self, pattern):
        """In what has been shown since the last match."""

        def search():
            has_ended = self.process.poll() is not None
            self._read()
            found = re.compile(pattern.encode()).search(self.shown, self._read_up_to)
            assert found or not has_ended, self.shown
            return found

        found = eventually(search, pattern)
        self._read_up_to = found.end()
        return found[0].decode()

    def wait(self):
        eventually(lambda: self._read() or self.process.poll() is not None, "the command to end")
        self._read()
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.wait(WAIT_TIMEOUT)
        os.close(self._keyboard)
        os.close(self._device)

    def _read(self):
        while select.select([self._keyboard], [], [], 0)[0]:
            self.shown += os.read(self._keyboard, 1 << 16)
