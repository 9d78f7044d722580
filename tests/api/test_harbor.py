"""A full node makes Harbor wait. Its 429 must have the words that Harbor looks for."""

import json
import re
import subprocess

import pytest
from e2b import RateLimitException, Template

from aenv.api.statuses import error_body
from aenv.errors import Busy
from tests.api.helpers import SDKS
from tests.support.harness import WAIT_TIMEOUT, eventually

WORDS = "maximum number of concurrent"
TASK = {
    "instruction.md": "Write the answer.",
    "task.toml": 'version = "1.0"\n[environment]\ncpus = 2\nmemory_mb = 512\n',
    "environment/Dockerfile": "FROM e2bdev/base\nRUN echo {name} > /tmp/question\n",
    # Long enough to outlast the few tries that Harbor gives any other error.
    "solution/solve.sh": "#!/bin/bash\nsleep 15; cp /tmp/question /tmp/answer\n",
    "tests/test.sh": "#!/bin/bash\ngrep -c {name} /tmp/answer > /logs/verifier/reward.txt\n",
}


@pytest.mark.parametrize("kind", [Busy, *Busy.__subclasses__()])
def test_every_429_has_its_cause_and_the_words(kind):
    assert re.fullmatch(f"the cause; .*{WORDS}.*", error_body(kind("the cause"))["message"])


@pytest.mark.vm
def test_a_full_node_refuses_starts_with_the_words_and_makes_a_build_wait(start_node):
    node = start_node(max_sandboxes=1, room_timeout="0s")
    sandbox = node.create()
    refusal = node.api.post("/v2/sandboxes", json={"templateID": "base"})
    assert refusal.status_code == 429
    assert re.search(f"max_sandboxes.*{WORDS}", refusal.json()["message"])
    (child,) = sandbox.fork()
    assert isinstance(child, RateLimitException) and WORDS in str(child)

    template = Template().from_template("base").run_cmd("true")
    build = Template.build_in_background(template, "patient", **node.sdk)

    def status():
        found = Template.get_build_status(build, **node.sdk)
        assert found.status.value != "error", found.reason
        return found

    eventually(lambda: any("Waiting for room" in x.message for x in status().log_entries))
    sandbox.kill()
    eventually(lambda: status().status.value == "ready", "the build")


@pytest.mark.vm
@pytest.mark.slow
def test_harbor_runs_more_trials_than_the_node_has_room_for(start_node, tmp_path):
    harbor = SDKS / "harbor/bin"
    assert harbor.exists(), "run scripts/install-sdks harbor"
    node = start_node(max_sandboxes=1, room_timeout="0s")
    for name in "first", "second":
        for file, content in TASK.items():
            (path := tmp_path / "tasks" / name / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content.format(name=name))
    words = "run --path tasks --agent oracle --env e2b --n-attempts 2 --n-concurrent 4 --yes"
    offline = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    subprocess.run(
        [harbor / "python", harbor / "harbor", *words.split()],
        env={**node.variables, **offline, "HOME": str(tmp_path)},
        cwd=tmp_path,
        timeout=10 * WAIT_TIMEOUT,
        check=True,
    )
    trials = [json.loads(each.read_text()) for each in tmp_path.glob("jobs/*/*/result.json")]
    assert [each["exception_info"] for each in trials] == [None] * 4
    assert [each["verifier_result"]["rewards"] for each in trials] == [{"reward": 1}] * 4
    assert 'route="POST /v2/sandboxes",status="429"' in node.api.get("/metrics").text
