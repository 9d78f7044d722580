"""`aenv connect` and `aenv start`, through a real pseudo-terminal."""

import signal

import pytest

from aenv.cli.sandbox.shell import until_escape
from tests.cli.helpers import aenv, error_of
from tests.support.harness import eventually, run

# It switches to the alternate screen and hides the cursor, as an editor does.
FULL_SCREEN = r"printf '\033[?1049h\033[?25lpid %s.' $$; exec sleep 1000"
SCREEN_RESTORED = r"\x1b\[\?1049l.*\x1b\[\?25h"


@pytest.mark.vm
def test_start_opens_a_shell_that_resizes_and_takes_ctrl_c(node, tidy, terminal):
    screen = terminal("start", "-e", "GREETING=hello")
    sandbox_id = screen.expect(r"[a-z0-9]{20}(?=\r\n)")
    screen.expect(r"user@sandbox")
    screen.type("echo $GREETING $TERM $(stty size)\r")
    screen.expect("hello xterm 30 120")

    screen.type("""sh -c 'echo wait""ing; until [ "$(stty size)" = "41 97" ]; do sleep .1; done""")
    screen.type("""; echo re""sized; exec sleep 1000'\r""")
    screen.expect("waiting")
    screen.resize(97, 41)
    screen.expect("resized")
    screen.type("\x03")
    screen.expect(r"user@sandbox")
    screen.type("exit $(($? - 100))\r")
    assert screen.wait() == 128 + signal.SIGINT - 100
    assert screen.is_as_before
    screen.expect(f"Sandbox {sandbox_id} pauses in")
    assert sandbox_id in node.sandbox_ids()


@pytest.mark.vm
@pytest.mark.parametrize("ending", [signal.SIGTERM, "escape"])
def test_leaving_restores_the_terminal_and_hangs_up(node, box, terminal, ending):
    screen = terminal("connect", box[:8], "sh", "-c", FULL_SCREEN)
    pid = screen.expect(r"(?<=pid )\d+(?=\.)")
    assert not screen.is_as_before
    if ending == "escape":
        screen.type("\r~.")
    else:
        screen.process.send_signal(ending)
    assert screen.wait() == 128 + (signal.SIGHUP if ending == "escape" else ending)
    assert screen.is_as_before
    screen.expect("(?s)" + SCREEN_RESTORED)
    sandbox = node.connect(box)
    eventually(lambda: run(sandbox, f"test -d /proc/{pid} || echo gone"), "the hang-up")


@pytest.mark.vm
def test_connect_resumes_and_says_why_it_was_cut(box, terminal):
    aenv("pause", box)
    screen = terminal("connect", box, "sh", "-c", FULL_SCREEN)
    screen.expect(r"pid \d+\.")
    aenv("pause", box)
    assert screen.wait() == 1
    assert screen.is_as_before
    screen.expect(f"(?s){SCREEN_RESTORED}.*is paused.*aenv resume {box}")
    aenv("resume", box, "-t", "1h")


def test_a_shell_needs_a_terminal(monkeypatch):
    monkeypatch.setattr("os.isatty", lambda _: False)
    assert "aenv exec abc COMMAND" in error_of("connect", "abc")


@pytest.mark.parametrize(
    ("typed", "passed"),
    [
        ([b"ls\r", b"~", b".", b"never"], b"ls\r"),
        ([b"a\r~.never"], b"a\r"),
        ([b"cd ~.", b"x"], b"cd ~.x"),
        ([b"~", b"/bin\r"], b"~/bin\r"),
        ([b"~~.\xff"], b"~.\xff"),
    ],
)
def test_the_escape_counts_only_at_the_start_of_a_line(typed, passed):
    assert b"".join(until_escape(iter(typed))) == passed
