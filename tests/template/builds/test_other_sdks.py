"""A short build by each of the SDKs under .venv/sdks."""

import subprocess

import pytest

from tests.api.helpers import SDKS
from tests.support.harness import run

PYTHON = """
import sys
from e2b import Template
template = Template(file_context_path=sys.argv[2]).from_base_image()
template.copy("note", "note").run_cmd("cp note copied")
Template.build(template, alias=sys.argv[1], cpu_count=2, memory_mb=512)
"""
JAVASCRIPT = """
const { Template } = require("e2b");
const [name, fileContextPath] = process.argv.slice(1);
const template = Template({ fileContextPath }).fromBaseImage();
template.copy("note", "note").runCmd("cp note copied");
Template.build(template, name, { cpuCount: 2, memoryMB: 512 });
"""


@pytest.mark.vm
@pytest.mark.parametrize(
    "command",
    [
        [SDKS / "python-2.45/bin/python", "-c", PYTHON],
        [SDKS / "node/bin/node", "-e", JAVASCRIPT],
    ],
    ids=["python-2.45", "javascript"],
)
def test_build(node, tidy, name, tmp_path, command):
    (tmp_path / "note").write_text(name)
    subprocess.run([*command, name, tmp_path], cwd=SDKS / "js", check=True)
    assert run(node.create(name), "cat copied") == name
