"""The way back after a stop that could not reach the store. The release has no outbox."""

import signal

from tests.support.harness import Node, run
from tests.support.store_outage import cache_ram, no_store


def test_the_release_commits_no_outbox_and_a_second_upgrade_revives_nothing(start_release):
    old = start_release()
    assert old.stop() == 0
    new = Node(old.home, stop_timeout="1s").start()
    try:
        sandbox = new.create()
        run(sandbox, "echo kept > note")
        sandbox.create_snapshot("earlier")
        cache_ram(new, sandbox)
        new.wait_until_stored(sandbox)
        with no_store(new):
            assert new.stop() == 0
        waiting = new.home / "outbox/sandboxes" / sandbox.sandbox_id
        assert waiting.exists()

        assert old.start().info(sandbox)["endReason"] == "node_lost"
        old.api.post("/gc").raise_for_status()
        assert old.stop() == 0

        assert not new.start().sandbox_ids()
        assert not waiting.exists()
        assert run(new.create("earlier"), "cat note") == "kept"
    finally:
        new.stop(signal.SIGKILL)
