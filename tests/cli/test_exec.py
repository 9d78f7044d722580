"""`aenv exec`, as a process with real pipes."""

import os
import signal
import subprocess

import pytest

from aenv.cli.output import seconds_until
from aenv.client.api import connect
from aenv.client.envd import REFRESH_DURATION, Guest
from tests.cli.helpers import aenv, error_of, invoke, spawn
from tests.support.harness import AENV, WAIT_TIMEOUT, eventually, run

pytestmark = pytest.mark.vm


def test_bytes_arguments_and_the_exit_code_pass_unchanged(box):
    data = os.urandom(1_200_000)
    words = [b"007", b"1e3", b"--help", b"-u", b"--", b"", b"$HOME; `id` *", b"a\nb", b"\xff\xc3"]
    script = 'cat; printf "%s\\0" "$(id -un)" "$PWD" "$A" "$@" >&2; exit 42'
    options = "-u", "root", "-w", "/tmp", "-e", "A=b=c"
    process = spawn("exec", *options, box[:8], "--", "sh", "-c", script, "sh", *words)
    out, err = process.communicate(data, WAIT_TIMEOUT)
    assert err.split(b"\0")[:-1] == [b"root", b"/tmp", b"b=c", *words]
    assert (process.returncode, out == data) == (42, True)


def test_ctrl_c_reaches_the_commands_children_and_a_second_kills(node, box):
    script = "trap 'echo caught' INT; sh -c 'echo $PPID; exec sleep 1000'; exec sleep 1000"
    with spawn("exec", box, "sh", "-c", script) as process:
        pid = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == b"caught\n"  # Only once its child has ended.
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT_TIMEOUT) == 128 + signal.SIGINT
    sandbox = node.connect(box)
    eventually(lambda: run(sandbox, f"test -d /proc/{pid} || echo gone"), "the kill")


def test_kill_tree_takes_daemons_along_at_a_signal_and_at_a_timeout(node, box):
    script = "(setsid sleep 3000 >/dev/null 2>&1 &); echo; exec sleep 1000"
    with spawn("exec", "--kill-tree", box, "sh", "-c", script) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT_TIMEOUT) == 128 + signal.SIGINT
    done = invoke("exec", "-n", "--kill-tree", "-t", "1s", box, "sh", "-c", script)
    assert done.code == 124 and "timeout of 1s" in done.err
    sandbox = node.connect(box)
    eventually(lambda: run(sandbox, "pgrep -xf 'sleep 3000' || echo none") == "none", "the kill")


def test_a_reader_that_leaves_ends_the_command(node, box):
    with spawn("exec", box, "sh", "-c", "echo $$; exec yes") as process:
        pid = int(process.stdout.readline())
        process.stdout.close()
        assert (process.wait(WAIT_TIMEOUT), process.stderr.read()) == (128 + signal.SIGPIPE, b"")
    sandbox = node.connect(box)
    eventually(lambda: run(sandbox, f"test -d /proc/{pid} || echo gone"), "the signal")


def test_failures_of_the_command_and_of_aenv_differ(box):
    assert invoke("exec", "-n", box, "sh", "-c", "kill -SEGV $$").code == 128 + signal.SIGSEGV
    assert invoke("exec", "-n", box, "no-such-program").code == 127
    done = invoke("exec", "-n", "-u", "nobody-here", box, "true")
    assert done.code == 125 and "invalid username" in done.err
    assert "before the sandbox's id" in error_of("exec", box, "-u", "root", "id")


def test_closed_streams_are_not_confused_with_the_connection(box):
    command = [*AENV, "exec", box, "sh", "-c", "cat; echo out; exit 7"]
    done = subprocess.run(["sh", "-c", 'exec "$@" <&- >&-', "sh", *command], timeout=WAIT_TIMEOUT)
    assert done.returncode == 7


def test_a_detached_command_goes_on(node, box):
    pid = aenv("exec", "-d", box, "sleep", "1000")
    assert run(node.connect(box), f"cat /proc/{pid}/comm") == "sleep"


@pytest.fixture
def guest(box):
    with connect() as client:
        yield Guest(client, client.call("GET", f"/sandboxes/{box}"))


def test_a_command_that_wants_no_more_input_still_ends_well(guest):
    endless = iter(lambda: b"y\n" * 50_000, None)
    result = guest.run(["sh", "-c", "head -n1; exec <&-; sleep .3; echo end"], endless)
    assert result == (0, b"y\nend\n", b"")


def test_input_that_fails_is_not_taken_for_complete(node, box, guest):
    def failing():
        yield b"half"
        raise LookupError("the disk broke")

    with pytest.raises(LookupError):
        guest.run(["sh", "-c", "cat >/dev/null && touch whole"], failing())
    assert not node.connect(box).files.exists("whole")


def test_a_sandbox_in_use_is_kept_from_its_deadline(node, box, guest, monkeypatch):
    monkeypatch.setattr("aenv.client.envd.REFRESH_DURATION", REFRESH_DURATION + 86400)
    with guest.keep_alive():
        eventually(lambda: seconds_until(node.api.get(f"/sandboxes/{box}").json()["endAt"]) > 7200)
