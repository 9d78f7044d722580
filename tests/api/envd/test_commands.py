import asyncio
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from aenv.vm.guest.exec_limits import MAX_STRING_SIZE
from tests.api.envd import results
from tests.support.harness import eventually

pytestmark = pytest.mark.vm

Shell = Callable[..., str]
NO_SUCH_PID = 999_999


def failure(wait: Callable[[], object]) -> CommandExitException:
    with pytest.raises(CommandExitException) as caught:
        wait()
    return caught.value


def test_output_and_exit_code(shared: Sandbox) -> None:
    result = shared.commands.run("echo out >/dev/stdout; echo 'é 😀 %s' >/dev/stderr")
    assert (result.stdout, result.stderr, result.exit_code) == ("out\n", "é 😀 %s\n", 0)
    assert result.error is None
    failed = failure(lambda: shared.commands.run("echo said; exit 3"))
    assert (failed.exit_code, failed.stdout, failed.error) == (3, "said\n", "exit status 3")


def test_the_login_shell_changes_no_result(shared: Sandbox) -> None:
    results.exit_codes_are_the_commands_own(shared)


def test_a_missing_program_exits_as_in_a_shell(shared: Sandbox) -> None:
    failed = failure(lambda: shared.commands.run("x", shell=["no-such-shell", "-c"]))
    assert failed.exit_code == 127
    assert "no-such-shell" in failed.stderr
    assert failure(lambda: shared.commands.run("x", shell=["/etc/passwd"])).exit_code == 126
    assert shared.commands.run("echo $0", shell=["sh", "-c"]).stdout == "sh\n"


def test_death_by_signal(shared: Sandbox) -> None:
    failed = failure(lambda: shared.commands.run("kill -TERM $$"))
    assert (failed.exit_code, failed.error) == (-1, "signal: terminated")


def test_environment_order(shared: Sandbox) -> None:
    command = 'echo "$FROM_CREATE $BOTH $HOME $USER $LOGNAME $E2B_SANDBOX $E2B_SANDBOX_ID $ODD"'
    result = shared.commands.run(command, envs={"BOTH": "command", "ODD": "a='b' \"%\" ü"})
    identity = f"true {shared.sandbox_id}"
    assert result.stdout == f"create command /home/user user user {identity} a='b' \"%\" ü\n"


def test_users(shared: Sandbox, sh: Shell) -> None:
    assert sh("id -un; pwd; sudo id -u").split() == ["user", "/home/user", "0"]
    assert sh("id -un; pwd", user="root").split() == ["root", "/root"]
    with pytest.raises(AuthenticationException, match="invalid username: 'newcomer'"):
        sh("true", user="newcomer")
    sh("groupadd extra && useradd -G extra newcomer", user="root")
    assert sh("id -Gn; pwd", user="newcomer").split() == ["newcomer", "extra", "/"]


def test_cwd(shared: Sandbox, folder: str) -> None:
    relative = folder.removeprefix("/home/user/")
    for cwd in (folder, relative, f"~/{relative}"):
        assert shared.commands.run("pwd", cwd=cwd).stdout == f"{folder}\n"
    with pytest.raises(InvalidArgumentException, match="'/nowhere' does not exist"):
        shared.commands.run("pwd", cwd="/nowhere")


@pytest.mark.parametrize("envs", [{"A=B": "c"}, {"": "c"}, {"A": "b\0c"}])
def test_impossible_variables_are_refused(shared: Sandbox, envs: dict[str, str]) -> None:
    with pytest.raises(InvalidArgumentException):
        shared.commands.run("true", envs=envs)


def test_what_the_kernel_would_refuse_is_refused_by_name(shared: Sandbox, sh: Shell) -> None:
    longest = "x" * (MAX_STRING_SIZE - len("A="))
    assert sh("printenv A | wc -c #".ljust(MAX_STRING_SIZE), envs={"A": longest}) == "131070"
    for script, envs, words in [
        ("true", {"A": longest + "x"}, "variable A .* limit of 131071"),
        ("true".ljust(MAX_STRING_SIZE + 1), {}, "an argument .* limit of 131071"),
        ("true", dict.fromkeys("ABCDEFGHIJKLMNOP", longest), "limit of 2097152"),
    ]:
        with pytest.raises(InvalidArgumentException, match=words):
            sh(script, envs=envs)
    with pytest.raises(InvalidArgumentException, match="4096 folders"):
        shared.commands.run("true", shell=["sh", "-c"], envs={"PATH": ":" * 100_000})


def test_a_command_inherits_nothing_from_the_agent(shared: Sandbox) -> None:
    def direct(*argv: str) -> list[str]:
        return shared.commands.run(argv[-1], shell=argv[:-1]).stdout.split()

    assert direct("ls", "/proc/self/fd") == ["0", "1", "2", "3"]
    assert direct("grep", "-E", "Sig(Blk|Ign)", "/proc/self/status")[1::2] == ["0" * 16] * 2
    assert direct("cat", "/proc/self/oom_score_adj") == ["0"]
    assert direct("sh", "-c", "ulimit -n; umask") == ["65536", "0022"]


def test_list_and_kill(shared: Sandbox, sh: Shell) -> None:
    handle = shared.commands.run("sleep 900", background=True, envs={"A": "ü"}, cwd="/tmp")
    (listed,) = [each for each in shared.commands.list() if each.pid == handle.pid]
    assert (listed.cmd, listed.args) == ("/bin/bash", ["-l", "-c", "sleep 900"])
    assert (listed.envs, listed.cwd, listed.tag) == ({"A": "ü"}, "/tmp", None)

    assert handle.kill()
    killed = failure(handle.wait)
    assert (killed.exit_code, killed.error) == (-1, "signal: killed")
    assert handle.pid not in [each.pid for each in shared.commands.list()]
    assert sh(f"test -e /proc/{handle.pid} || echo reaped") == "reaped"
    assert not handle.kill()
    assert not shared.commands.kill(NO_SUCH_PID)


def test_the_timeout_kills_even_a_disconnected_command(shared: Sandbox) -> None:
    handle = shared.commands.run("sleep 900", background=True, timeout=5)
    handle.disconnect()
    with pytest.raises(TimeoutException):
        shared.commands.run("sleep 901", timeout=5)
    eventually(lambda: not any("sleep 90" in each.args[-1] for each in shared.commands.list()))


def test_neither_a_disconnect_nor_the_timeout_of_connect_kills(shared: Sandbox) -> None:
    handle = shared.commands.run("cat", background=True, stdin=True, timeout=0)
    handle.disconnect()
    with pytest.raises(TimeoutException):
        shared.commands.connect(handle.pid, timeout=1).wait()
    again = shared.commands.connect(handle.pid)
    again.send_stdin("alive")
    again.close_stdin()
    assert again.wait().stdout == "alive"


def test_an_exit_is_remembered(shared: Sandbox) -> None:
    handle = shared.commands.run("echo gone; exit 4", background=True)
    failure(handle.wait)
    late = failure(shared.commands.connect(handle.pid).wait)
    assert (late.exit_code, late.stdout) == (4, "")
    with pytest.raises(NotFoundException):
        shared.commands.connect(NO_SUCH_PID)


def test_the_end_waits_for_the_pipes_unless_signalled(shared: Sandbox, sh: Shell) -> None:
    assert sh("(sleep 1; echo late) & echo early").split() == ["early", "late"]
    handle = shared.commands.run("sleep 900 & echo early", background=True)
    eventually(lambda: not shared.files.exists(f"/proc/{handle.pid}"))
    assert handle.kill()
    assert handle.wait().stdout == "early\n"


def test_stdin(shared: Sandbox) -> None:
    handle = shared.commands.run("wc -c", background=True, stdin=True, timeout=0)
    handle.send_stdin("")
    handle.send_stdin(b"\0\xff" * 500_000)
    shared.commands.stream_input(handle.pid, ["é", b"x" * 300_000, ""])
    handle.close_stdin()
    assert handle.wait().stdout == "1300002\n"
    with pytest.raises(NotFoundException):
        shared.commands.send_stdin(NO_SUCH_PID, "x")
    with pytest.raises(NotFoundException):
        shared.commands.stream_input(NO_SUCH_PID, [])


def test_input_of_the_wrong_kind(shared: Sandbox) -> None:
    closed = shared.commands.run("sleep 900", background=True)
    terminal = shared.pty.create(PtySize(24, 80))
    closed.close_stdin()
    closed.close_stdin()
    for mistake in (
        lambda: closed.send_stdin("x"),
        lambda: shared.pty.send_stdin(closed.pid, b"x"),
        lambda: shared.pty.resize(closed.pid, PtySize(1, 1)),
        lambda: shared.commands.send_stdin(terminal.pid, "x"),
        lambda: shared.commands.close_stdin(terminal.pid),
    ):
        with pytest.raises(SandboxException, match=r"terminal|not enabled"):
            mistake()
    assert closed.kill()
    assert terminal.kill()


def test_a_blocked_write_to_stdin_holds_up_nothing_else(shared: Sandbox, sh: Shell) -> None:
    handle = shared.commands.run("sleep 900", background=True, stdin=True)
    with pytest.raises(TimeoutException):
        handle.send_stdin(b"x" * (1 << 20), request_timeout=1)
    assert sh("echo fine") == "fine"
    assert handle.kill()


def test_terminal(shared: Sandbox) -> None:
    handle = shared.pty.create(PtySize(rows=24, cols=80), envs={"A": "b"}, cwd="/tmp", timeout=0)
    handle.disconnect()
    handle = shared.pty.connect(handle.pid, timeout=0)
    seen = bytearray()
    output = iter(handle)

    def expect(text: bytes) -> None:
        while text not in seen:
            seen.extend(next(output)[2] or b"")

    shared.pty.send_stdin(handle.pid, b'echo "$(stty size) $A $TERM $PWD $(stat -c %U $(tty))"\n')
    expect(b"24 80 b xterm-256color /tmp user")
    shared.pty.resize(handle.pid, PtySize(rows=50, cols=132))
    shared.pty.stream_input(handle.pid, ["sh -c 'stty size; exec sleep 900'\n"])
    expect(b"50 132")
    shared.pty.send_stdin(handle.pid, b"\x03")
    expect(b"^C")
    shared.pty.send_stdin(handle.pid, b"code=$?; sleep 900 & exit $code\n")
    assert failure(handle.wait).exit_code == 128 + signal.SIGINT


def test_a_terminal_is_as_under_sshd(shared: Sandbox) -> None:
    results.a_terminal_is_as_under_sshd(shared)


def test_many_commands_at_once(sh: Shell) -> None:
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda n: sh(f"echo {n}"), range(32))) == [*map(str, range(32))]


def test_git_helpers(shared: Sandbox, folder: str) -> None:
    origin, clone = f"{folder}/an origin", f"{folder}/clone"
    shared.git.init(origin, initial_branch="main")
    shared.files.write(f"{origin}/a file", "text")
    assert shared.git.status(origin).has_untracked
    shared.git.add(origin)
    shared.git.commit(origin, "It's 100% done", author_name="A", author_email="a@example.com")
    shared.git.clone(origin, clone)
    shared.git.create_branch(clone, "topic")
    assert shared.git.branches(clone).current_branch == "topic"
    assert shared.files.read(f"{clone}/a file") == "text"


def test_async(shared: Sandbox) -> None:
    async def main() -> None:
        sandbox = await AsyncSandbox.connect(shared.sandbox_id)
        heard: list[str] = []
        cat = await sandbox.commands.run("cat", background=True, stdin=True, on_stdout=heard.append)
        second = await sandbox.commands.connect(cat.pid)
        assert cat.pid in [each.pid for each in await sandbox.commands.list()]
        await cat.send_stdin("one ")
        async with sandbox.commands.stream_input(cat.pid) as stream:
            await stream.send("two ")
            await stream.send(b"three")
        await cat.close_stdin()
        assert (await cat.wait()).stdout == (await second.wait()).stdout == "one two three"
        assert "".join(heard) == "one two three"

        shown = bytearray()
        terminal = await sandbox.pty.create(PtySize(24, 80), on_data=shown.extend)
        await sandbox.pty.resize(terminal.pid, PtySize(30, 90))
        await sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        await terminal.wait()
        assert b"30 90" in shown

        sleeper = await sandbox.commands.run("sleep 900", background=True)
        assert await sleeper.kill()
        with pytest.raises(TimeoutException):
            await sandbox.commands.run("sleep 900", timeout=1)

    asyncio.run(main())


def test_each_command_sees_the_accounts_as_they_are_now(shared, sh):
    def as_root(script):
        shared.commands.run(script, user="root")

    def facts():
        return shared.commands.run("echo $(id -u) $(id -G) $HOME $LANG", user="late").stdout.split()

    sh("true")
    as_root("echo late:x:2001:2001::/tmp:/bin/sh >>/etc/passwd")
    assert facts() == ["2001", "2001", "/tmp", "C.UTF-8"]
    as_root("sed -i s/late:x:2001/late:x:2002/ /etc/passwd")
    assert facts() == ["2002", "2001", "/tmp", "C.UTF-8"]
    as_root("echo more:x:2003:late >>/etc/group")
    assert facts() == ["2002", "2001", "2003", "/tmp", "C.UTF-8"]
    as_root("sed -i /^more:/d /etc/group")
    assert facts() == ["2002", "2001", "/tmp", "C.UTF-8"]
    as_root("rm /dev/.aenv-profile-*")
    assert facts() == ["2002", "2001", "/tmp", "C.UTF-8"]
    as_root("sed -i /^late:/d /etc/passwd")
    with pytest.raises(AuthenticationException, match="invalid username"):
        facts()
