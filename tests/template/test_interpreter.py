"""`code-interpreter-v1`, built by its command and used through `e2b_code_interpreter`."""

import base64
import math
from functools import partial
from pathlib import Path

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from tests.support.harness import WAIT_TIMEOUT, eventually

pytestmark = [pytest.mark.vm, pytest.mark.slow, pytest.mark.timeout(20 * WAIT_TIMEOUT)]

WHEELS = Path(__file__).parents[2] / ".venv/sdks/wheels"
JS_BEGINS = "x = 5; require('fs').writeFileSync('began', '')"


@pytest.fixture(scope="module")
def _template(aenv):
    done = aenv("build-interpreter", "--wheels", WHEELS)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def sandbox(node, tidy, _template):
    return Sandbox.create(timeout=3600, envs={"AT_CREATE": "a b"}, **node.sdk)


@pytest.fixture
def run_code(sandbox):
    return partial(sandbox.run_code, timeout=5 * WAIT_TIMEOUT)


def printed(execution):
    assert execution.error is None, execution.error
    return "".join(execution.logs.stdout)


def test_results_output_and_errors(run_code):
    assert run_code("x = 20").results == []
    execution = run_code("import os, sys\nprint('ü'); os.system('echo child >&2')\nx + 1")
    assert (execution.text, execution.execution_count) == ("21", 2)
    assert (execution.logs.stdout, execution.logs.stderr) == (["ü\n"], ["child\n"])
    assert run_code("{'a': [1, None]}").results[0].json == {"a": [1, None]}
    assert run_code("import asyncio\nawait asyncio.sleep(0, 'awaited')").text == "'awaited'"
    assert len(printed(run_code("print('x' * 3_000_000, end='')"))) == 3_000_000

    error = run_code("def f():\n    return 1 / 0\nf()").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in error.traceback
    assert run_code("1 +").error.name == "SyntaxError"
    assert run_code("os._exit(3)").error.name == "DeadKernelError"
    assert run_code("x").error.name == "NameError"


def test_code_is_told_of_the_authority_of_header_rules(sandbox, run_code):
    sandbox.update_network({"rules": {"a.test": [{"transform": {"headers": {"a": "b"}}}]}})
    ours = sandbox.files.read("/usr/local/share/ca-certificates/aenv-egress.crt")
    code = "import os\nprint(open(os.environ['REQUESTS_CA_BUNDLE']).read())"
    assert ours.strip() in printed(run_code(code))


def test_output_is_streamed(sandbox, run_code):
    code = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.05)\n1"
    assert run_code(code, on_stdout=lambda _: sandbox.files.write("go", "")).text == "1"


def test_rich_results(run_code):
    (table,) = run_code(
        "import pandas\npandas.DataFrame({'n': [1.5, None], 2: ['a', 'b']})"
    ).results
    assert table.data == {"n": [1.5, None], "2": ["a", "b"]}
    assert "<table" in table.html
    execution = run_code(
        "import matplotlib.pyplot as plt\nplt.figure(figsize=(1, 1)).gca()\nplt.show()"
    )
    (figure,) = execution.results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert not figure.is_main_result


COLUMNS = {
    "[1.4e-15, 1.23456789e-12, 0.1 + 0.2]": [1.4e-15, 1.23456789e-12, 0.1 + 0.2],
    "[np.inf, -np.inf, np.nan]": [math.inf, -math.inf, None],
    "np.array([0.5, 3, 2**-100], 'float32')": [0.5, 3.0, 2**-100],
    "np.array([0, 2**53 + 1, 2**64 - 1], 'uint64')": [0, 2**53 + 1, 2**64 - 1],
    "[10**30, True, None]": [10**30, True, None],
    "pd.array([2**62 + 1, None, 3], 'Int64')": [2**62 + 1, None, 3],
    "pd.array([True, None, False], 'boolean')": [True, None, False],
    "['Infinity', 'ü\\\\', None]": ["Infinity", "ü\\", None],
    "pd.Categorical(['b', None, 'a'])": ["b", None, "a"],
    "pd.to_datetime([1, None, 0])": ["1970-01-01T00:00:00.000000001", None, "1970-01-01T00:00:00"],
    "[pd.Timestamp('2020-01-02 03:04+05:30')] * 3": ["2020-01-02T03:04:00+05:30"] * 3,
    "pd.to_timedelta([1, None, 0])": ["P0DT0H0M0.000000001S", None, "P0DT0H0M0S"],
    "pd.period_range('2020-01', periods=3, freq='M')": ["2020-01", "2020-02", "2020-03"],
    "[Decimal('0.10'), date(2020, 1, 2), b'\\xff']": ["0.10", "2020-01-02", "/w=="],
    "[np.array([1, 2]), {'a': (np.int8(1), np.nan)}, 1j]": [[1, 2], {"a": [1, None]}, "1j"],
}


def test_data_holds_a_frames_values_as_they_are(run_code):
    columns = ", ".join(f"pd.Series({text}, name='x')" for text in COLUMNS)
    code = f"""
import numpy as np, pandas as pd
from datetime import date
from decimal import Decimal
frame = pd.concat([{columns}], axis=1)
display(frame, [1.5])
frame"""
    shown, listed, last = run_code(code).results
    assert repr(list(last.data.values())) == repr(list(COLUMNS.values()))  # True is not 1.
    assert list(last.data)[:3] == ["x", "x.1", "x.2"]
    assert (shown.data, shown.html, shown.is_main_result) == (last.data, last.html, False)
    assert (listed.json, listed.extra) == ([1.5], None)


def test_javascript(run_code):
    js = partial(run_code, language="javascript")
    assert js("let x = 20").results == []
    execution = js("let x = await Promise.resolve(21); console.error('ü'); ({ x: [x, null] })")
    assert (execution.results[0].json, execution.logs.stderr) == ({"x": [21, None]}, ["ü\n"])
    assert [js(code).text for code in ("2n ** 64n", "-0", "Promise.resolve('a')")] == [
        *("18446744073709551616n", "-0", "'a'")
    ]
    code = "console.log(require('os').userInfo().username, process.env.AT_CREATE, process.env.NOW)"
    assert printed(js(code, envs={"NOW": "c"})) == "user a b c\n"
    assert printed(run_code(code, language="js")) == "user a b undefined\n"
    assert len(printed(js("console.log('x'.repeat(3e6))"))) == 3_000_001
    error = js("null.x").error
    assert (error.name, error.value[:22]) == ("TypeError", "Cannot read properties")
    assert (js("1 +").error.name, js("throw 5").error.value) == ("SyntaxError", "5")
    assert js("process.exit(3)").error.name == "DeadKernelError"
    assert js("x").error.name == "ReferenceError"


def test_variables(sandbox, run_code):
    code = "import os\n[os.getenv(name) for name in ('AT_CREATE', 'NOW', 'E2B_SANDBOX_ID')]"
    assert run_code(code, envs={"NOW": "c"}).results[0].json == ["a b", "c", sandbox.sandbox_id]
    assert run_code(code).results[0].json[1] is None
    bash = partial(run_code, 'echo "$AT_CREATE/$(printenv NOW)"', language="bash")
    assert printed(bash(envs={"NOW": "'$c"})) == "a b/'$c\n"
    assert printed(bash()) == "a b/\n"


def test_contexts(sandbox, run_code):
    context = sandbox.create_code_context(language="bash", cwd="/tmp")
    inside = partial(run_code, context=context)
    inside("declare x=kept")
    assert printed(inside("echo $x $PWD")) == "kept /tmp\n"
    assert printed(run_code("echo $x $PWD", language="bash")) == "/home/user\n"
    assert inside("(exit 7)").error.value == "7"
    sandbox.restart_code_context(context)
    assert printed(inside("echo $x")) == "\n"
    listed = sandbox.list_code_contexts()
    assert [each.language for each in listed] == ["python", "bash", "bash"]

    sandbox.remove_code_context(context)
    with pytest.raises(NotFoundException):
        inside("true")
    with pytest.raises(SandboxException, match="'r' is not supported"):
        run_code("1", language="r")
    with pytest.raises(SandboxException, match="'/nowhere' is not a directory"):
        sandbox.create_code_context(cwd="/nowhere")


@pytest.mark.parametrize(
    ("language", "endless", "show"),
    [
        ("python", "x = 5\nopen('began', 'w')\nwhile True: pass", "print(x)"),
        ("bash", "x=5; touch began; while true; do sleep 999; done", "echo $x"),
        ("js", f"{JS_BEGINS}; while (true);", "console.log(x)"),
        ("js", f"{JS_BEGINS}; await new Promise(() => {{}})", "console.log(x)"),
    ],
)
def test_a_client_that_disconnects_interrupts_its_cell(sandbox, run_code, language, endless, show):
    def has_begun_and_was_abandoned():
        with pytest.raises(TimeoutException):
            run_code(endless, language=language, timeout=2)
        return sandbox.files.exists("began")

    eventually(has_begun_and_was_abandoned)
    assert printed(run_code(show, language=language)) == "5\n"


def test_state_survives_fork_and_pause(node, sandbox, run_code):
    first = run_code("import random\nseen = ['parent']\nrandom.random()").text
    assert Sandbox.create(**node.sdk).run_code("import random\nrandom.random()").text != first
    for number, child in enumerate(sandbox.fork(count=2)):
        execution = child.run_code(f"seen.append({number})\nseen")
        assert execution.results[0].json == ["parent", number]
    sandbox.pause()
    assert sandbox.connect().run_code("seen").results[0].json == ["parent"]
