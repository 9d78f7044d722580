"""Rules are loaded inside the node, so the library's limits must not be the node's."""

import os
import resource
import subprocess
from contextlib import ExitStack

import pytest

from aenv.errors import HostError
from aenv.vm import linux
from aenv.vm.network import nftables

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")

FD_SETSIZE = 1024


def test_rules_load_when_no_descriptor_is_left_that_select_could_take():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as exits, linux.inside("net"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        exits.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(FD_SETSIZE):
            exits.enter_context(open(os.devnull))
        nftables.load("add table inet crowded")
        assert subprocess.check_output(["nft", "list", "tables"]) == b"table inet crowded\n"


def test_a_refusal_gives_the_librarys_reason():
    with linux.inside("net"), pytest.raises(HostError, match="syntax error"):
        nftables.load("add nonsense")
