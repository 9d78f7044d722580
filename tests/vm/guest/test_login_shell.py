"""`bash -l -c` as the node runs it, with this host's bash and a home of the test's own."""

import signal
import subprocess

import pytest

from aenv.vm.guest.login_shell import PROFILE_READER, without_login

LOGOUT = "echo bye; echo bye >&2; false\n"


@pytest.fixture
def login(tmp_path):
    """Runs a script after a given profile, and returns its exit code and its two outputs."""
    reader = tmp_path / "reader"
    reader.write_bytes(PROFILE_READER.replace(b"/etc/profile", bytes(tmp_path / "system")))
    (tmp_path / ".bash_logout").write_text(LOGOUT)

    def run(script, profile="", *words, options="-l -c", stdin="", **variables):
        (tmp_path / ".profile").write_text(profile)
        env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", **variables}
        argv, env = without_login(["/bin/bash", *options.split(), script, *words], env, str(reader))
        argv = ["env", "--default-signal", *argv]  # Or `trap -p` lists what pytest ignores.
        done = subprocess.run(argv, env=env, input=stdin, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return run


PROFILES = [
    "",
    "echo welcome; echo warning >&2; read -r line; false",
    "set -euxo pipefail; false; true",
    "trap 'echo trapped; exit 9' EXIT ERR",
    "exec >/dev/null 2>&1",
    "if this is not bash",
    "return 5",
    "exec sh",
    "set -v",
    "(false; exit) && echo wrong >>~/.profile && exit",
]
# Bash gives up on its start-up file at these.
ABANDONED = ['set -u; [ -z "$PS1" ]', ": ${TOKEN:?}", "f() { : ${TOKEN:?}; }; set -ex; f"]
SCRIPTS = [
    "set -e; exit 0",
    "set -e; exit 3",
    "exit",
    "",
    "false; echo $? $UNSET; false | cat",
    "trap 'echo $?; exit 4' EXIT; set -e; exit 3",
    "exec sh -c 'exit 5'",
    "kill -TERM $$",
    "cat",
    "true\nmissing-program",
    "echo (",
    "echo $0 $# $SHLVL $-; env | grep -v ^_= | sort; compgen -v aenv; ls /proc/self/fd; true",
]


@pytest.mark.parametrize("profile", PROFILES)
def test_the_result_is_that_of_a_plain_shell(login, tmp_path, profile):
    env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    for script in SCRIPTS:
        argv = ["/bin/bash", "-c", script]
        plain = subprocess.run(argv, env=env, input="in\n", capture_output=True, text=True)
        expected = plain.returncode, plain.stdout, plain.stderr
        assert login(script, profile, stdin="in\n") == expected, script


def test_the_profile_is_read(login, tmp_path):
    (tmp_path / "system").write_text("ORDER=system")
    profile = "ORDER+=,user; declare -A kept=([a]=b); greet() { echo hello; }; umask 027"
    assert login("echo $ORDER ${kept[a]} $(greet; umask)", profile)[1] == (
        "system,user b hello 0027\n"
    )
    (tmp_path / ".bash_profile").write_text("ORDER+=,first")
    assert login("echo $ORDER", profile, SSH_CLIENT="x")[1] == "system,first\n"


def test_the_command_still_takes_the_shells_pid(login):
    assert login("sh -c 'kill -KILL $$'") == (-signal.SIGKILL, "", "")


def test_a_daemon_of_the_profile_holds_none_of_the_commands_pipes(login):
    profile = "held=$(ls -l /proc/self/fd 2>&1 | grep -c pipe:)"
    assert login("echo $held", profile)[1] == "2\n"  # Those are its own two outputs.


@pytest.mark.parametrize("profile", ABANDONED)
def test_an_error_that_ends_the_profile_changes_no_result(login, profile):
    expected = {
        "echo $KEPT $UNSET $-; trap -p": (0, "1 hBc\n", ""),
        "exit 3": (3, "", ""),
        "exec echo hi; echo after": (0, "hi\n", ""),
        "(echo sub; exit 4)": (4, "sub\n", ""),
        "false | cat": (0, "", ""),
    }
    assert {script: login(script, f"KEPT=1; {profile}") for script in expected} == expected


@pytest.mark.parametrize("profile", ["exit 0", "trap : EXIT; true && exit 1"])
def test_a_profile_that_exits_is_no_success(login, profile):
    assert login("echo ran", profile) == (126, "", "bash: the login profile ended the shell\n")
    assert login("echo ran", f"f() {{ {profile}; }}; f")[:2] == (126, "")


def test_the_profile_sees_its_own_last_argument_and_statuses(login):
    profile = "true last; A=$_; false; B=$?; false | true; C=${PIPESTATUS[*]}"
    assert login("echo $A $B $C", profile)[1] == "last 1 1 0\n"


def test_the_callers_own_start_up_file_and_options_hold(login, tmp_path):
    (tmp_path / "mine").write_text("MINE=$FIRST,read")
    for path in "$HOME/mine", "~/mine":
        assert login("echo $MINE $BASH_ENV", "FIRST=1", BASH_ENV=path)[1] == f"1,read {path}\n"
    assert login("echo $MINE", "export BASH_ENV=~/mine")[1] == ",read\n"
    assert login("false; echo on", "false", options="-lec") == (1, "", "")
    assert login("echo $0 $1", "", "a", "b", options="--login -c")[1] == "a b\n"


@pytest.mark.parametrize(
    "argv", ["bash -c x", "bash -i -l", "bash -l -c -i x", "bash -l file", "sh -l -c x", "bash -lc"]
)
def test_other_commands_are_left_alone(argv):
    assert without_login(argv.split(), {}) is None
