"""Tasks for the real Harbor, and a way to run them on aenv."""

import json
import subprocess
from pathlib import Path

from tests.api.helpers import SDKS

HARBOR = SDKS / "harbor/bin"
ENVIRONMENT = "aenv.integrations.harbor:AenvEnvironment"
SIZES = "cpus = 1\nmemory_mb = 300\n"
# The service makes a token as it starts. Only a request by its name gets that.
TWO_SERVICES = {
    "task.toml": f"""{SIZES}env = {{ GREETING = "it's $5" }}
        healthcheck = {{ command = "wget -qO- http://api/token", retries = 30 }}""",
    "environment/Dockerfile": "FROM IMAGE\nRUN touch built\n",
    "environment/site/page": "from the task",
    "environment/docker-compose.yaml": """
services:
  main:
    depends_on: {api: {condition: service_healthy}}
  api:
    image: IMAGE
    command: sh -c 'cat /proc/sys/kernel/random/uuid > /www/token; exec httpd -f -h /www'
    volumes: ["./site:/www"]
    healthcheck: {test: "wget -qO- http://localhost/token", interval: 15s, retries: 99}
""",
    "solution/solve.sh": "wget -qO answer http://api/page",
    "tests/test.sh": """wget -qO /logs/verifier/token http://api/token
        [[ -e built && $(<answer) == "from the task" && $GREETING == "it's \\$5" ]]""",
}


def write_task(folder, image, files):
    """`task.toml` holds only the environment's table, and `test.sh` only a condition."""
    files = {"instruction.md": "Do it.", "task.toml": SIZES, "solution/solve.sh": ""} | files
    files["task.toml"] = f'version = "1.0"\n[environment]\n{files["task.toml"]}\n'
    files["solution/solve.sh"] = f"#!/bin/bash\n{files['solution/solve.sh']}\n"
    reward = "echo $((! $?)) > /logs/verifier/reward.txt"
    files["tests/test.sh"] = f"#!/bin/bash\nset -x\n{files.get('tests/test.sh', '')}\n{reward}\n"
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content.replace("IMAGE", image))


def start_job(node, work, *words):
    assert HARBOR.exists(), "run scripts/install-sdks harbor"
    offline = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    env = {
        **node.variables,
        **offline,
        "HOME": str(work),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [HARBOR / "python", HARBOR / "harbor", "run", "--path=tasks", "--yes", "--quiet"]
    return subprocess.Popen([*command, f"--env={ENVIRONMENT}", *words], env=env, cwd=work)


def run_job(node, work, name, *words):
    """Returns each trial's result, with its folder added."""
    assert start_job(node, work, f"--job-name={name}", *words).wait() == 0
    files = sorted(work.glob(f"jobs/{name}/*/result.json"))
    return [json.loads(file.read_text()) | {"folder": file.parent} for file in files]


def outcome(trial):
    if trial["exception_info"]:
        return trial["exception_info"]["exception_message"]
    return trial["verifier_result"]["rewards"]["reward"]
