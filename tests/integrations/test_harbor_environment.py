"""`AenvEnvironment`, under the real Harbor."""

import re
import signal

import pytest

from tests.integrations.harbor_jobs import (
    SIZES,
    TWO_SERVICES,
    outcome,
    run_job,
    start_job,
    write_task,
)
from tests.support.harness import WAIT_TIMEOUT, eventually

pytestmark = [pytest.mark.vm, pytest.mark.slow, pytest.mark.timeout(20 * WAIT_TIMEOUT)]

TASKS = {
    "one-container": {
        "task.toml": f'{SIZES}storage_mb = 1024\nenv = {{ GREETING = "hello" }}',
        "environment/Dockerfile": 'FROM IMAGE\nCOPY start /\nENTRYPOINT ["sh", "/start"]\n',
        "environment/start": """sleep 2; mkdir /www; echo $GREETING > /www/page
            cat /proc/sys/kernel/random/uuid > /www/token; httpd -h /www; exec "$@" """,
        # The sleep holds the command's output open.
        "solution/solve.sh": "wget -qO answer 127.0.0.1/page; sleep 9999 >/proc/$PPID/fd/1 &",
        "tests/test.sh": """cp /www/token /logs/verifier; ln -s /etc/passwd /logs/verifier/link
            memory=$(awk '/MemTotal/ { print $2 }' /proc/meminfo) disk=$(stat -fc '%b * %S' /)
            [[ $(</app/answer) == hello ]] && (($(nproc) == 1 && memory < 300 << 10 &&
                memory > 200 << 10 && disk <= 1 << 30 && disk > 900 << 20))""",
    },
    "several-stages": {
        "task.toml": f'{SIZES}network_mode = "no-network"\nworkdir = "/tmp"',
        "environment/Dockerfile": """FROM IMAGE AS build
            RUN wget -qO made http://$(echo IMAGE | cut -d/ -f1)/v2/
            FROM IMAGE
            COPY --from=build /app/made /question
            USER app""",
        "solution/solve.sh": "cp /question answer",
        "tests/test.sh": """! wget -T 5 -O- http://$(echo IMAGE | cut -d/ -f1)/v2/ &&
            [[ $(</tmp/answer) == {} && $(whoami) == app ]]""",
    },
    "prebuilt": {
        "task.toml": f'{SIZES}docker_image = "IMAGE"',
        "environment/question": "given",
        "solution/solve.sh": "cp question answer",
        "tests/test.sh": "[[ $(</app/answer) == given ]]",
    },
    "two-services": TWO_SERVICES,
}


def leftovers(node):
    names = {name for each in node.api.get("/v2/templates").json() for name in each["names"]}
    return node.sandbox_ids() | node.vmms() | (names - {"base", "docker"})


def test_the_oracle_scores_1_and_an_idle_agent_0(docker_node, tmp_path):
    for name, files in TASKS.items():
        write_task(tmp_path / "tasks" / name, docker_node.image, files)
    solved = run_job(docker_node, tmp_path, "solved", "--agent=oracle", "--n-attempts=2")
    assert [(x["task_name"], outcome(x)) for x in solved] == [(x, 1) for x in sorted([*TASKS] * 2)]
    for name in "one-container", "two-services":  # Both trials began from one running set-up.
        tokens = [file.read_text() for file in tmp_path.glob(f"jobs/solved/{name}*/verifier/token")]
        assert len(tokens) == 2 and tokens[0] == tokens[1] != ""
    assert not [file for file in tmp_path.glob("jobs/solved/*/verifier/*") if file.is_symlink()]

    idle = run_job(docker_node, tmp_path, "idle", "--agent=nop")
    assert [outcome(trial) for trial in idle] == [0] * len(TASKS)
    for trial in idle:  # Nothing was built again.
        assert " the machine" not in (log := (trial["folder"] / "trial.log").read_text()), log
    eventually(lambda: not leftovers(docker_node), "the node to be empty")


def test_what_cannot_work_is_an_error_and_no_score(docker_node, tmp_path):
    compose = "environment/docker-compose.yaml"
    tasks = {
        "a-mount": {"environment/Dockerfile": "FROM IMAGE\nRUN --mount=type=ssh true"},
        "b-entrypoint": {"environment/Dockerfile": "FROM IMAGE\nENTRYPOINT echo broken; exit 3"},
        "c-outside": {
            compose: "services:\n  main:\n    image: IMAGE\n    volumes: [../data:/data]"
        },
        "d-service": {
            compose: "services:\n  main: {image: IMAGE}\n  db: {image: IMAGE, command: cat /gone}"
        },
    }
    for name, files in tasks.items():
        write_task(tmp_path / "tasks" / name, docker_node.image, files)
    mount, entrypoint, outside, service = map(outcome, run_job(docker_node, tmp_path, "job"))
    assert mount.endswith("Dockerfile: line 2: RUN --mount=type=ssh is not supported")
    assert entrypoint.endswith("failed with exit status 3:\nbroken")
    assert "docker-compose.yaml: line 4: services.main.volumes.0: ../data is not" in outside
    assert "can't open '/gone'" in service
    eventually(lambda: not leftovers(docker_node), "the node to be empty")


def test_trials_wait_for_room(start_node, tmp_path):
    node = start_node(max_sandboxes=1, room_timeout="0s")
    files = {"environment/Dockerfile": "FROM e2bdev/base", "solution/solve.sh": "sleep 3"}
    write_task(tmp_path / "tasks/task", "", files)
    assert list(map(outcome, run_job(node, tmp_path, "job", "--n-attempts=3"))) == [1, 1, 1]
    assert 'route="POST /v2/sandboxes",status="429"' in node.api.get("/metrics").text


def test_sandboxes_have_labels_and_ctrl_c_leaves_nothing(docker_node, tmp_path):
    node = docker_node
    running = {
        "environment/Dockerfile": "FROM IMAGE",
        "solution/solve.sh": "touch /began; sleep 9999",
    }
    write_task(tmp_path / "tasks/running", node.image, running)
    building = {"environment/Dockerfile": "FROM IMAGE\nRUN sleep 9999"}
    write_task(tmp_path / "tasks/building", node.image, building)
    job = start_job(node, tmp_path, "--job-name=stopped")

    def trials():
        listed = node.api.get("/v2/sandboxes", params={"metadata": "harbor.job=stopped"}).json()
        return [each for each in listed if "harbor.trial" in each["metadata"]]

    try:
        (trial,) = eventually(trials, "the trial")
        assert trial["metadata"]["harbor.task"] == "running"
        assert (tmp_path / "jobs/stopped" / trial["metadata"]["harbor.trial"]).is_dir()
        eventually(lambda: node.connect(trial["sandboxID"]).files.exists("/began"), "its agent")
        job.send_signal(signal.SIGINT)
        job.wait(WAIT_TIMEOUT)
    finally:
        job.kill()
    assert not node.sandbox_ids()
    eventually(lambda: not leftovers(node), "the build to stop")


def test_a_project_of_several_files_runs_and_a_service_that_dies_is_named(docker_node, tmp_path):
    files = {
        "task.toml": f'{SIZES}env = {{ WORD = "passed" }}',
        "environment/docker-compose.yaml": """
            include: [more/compose.yaml]
            services: {main: {extends: {file: more/base.yaml, service: base}}}
            volumes: {data: }""",
        "environment/more/base.yaml": """
            services: {base: {image: IMAGE, volumes: ["data:/data", "./site:/site"]}}""",
        "environment/more/compose.yaml": """
            services:
              api:
                image: IMAGE
                volumes: [./site:/site]
                command: sh -c 'until rm /site/stop 2>&-; do sleep 1; done; echo ${WORD:?}; exit 7'
              done:
                image: IMAGE
                volumes: [./site:/site]
                command: sh -c 'until rm /site/end; do sleep 1; done'""",
        "environment/more/site/page": "",
        "solution/solve.sh": "cd /site; touch stop end; while ls stop || ls end; do sleep 1; done",
        "tests/test.sh": "[[ -e /site/page && -d /data ]]",
    }
    write_task(tmp_path / "tasks/task", docker_node.image, files)
    (trial,) = run_job(docker_node, tmp_path, "job", "--agent=oracle")
    assert outcome(trial) == 1
    log = (trial["folder"] / "trial.log").read_text()
    assert re.search(r"service api: Exited \(7\).*\npassed", log) and "service done" not in log, log
