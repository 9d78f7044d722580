"""The interpreter's bash context needs nothing of a guest, so its corners are tried on the host."""

import signal

from aenv.template.interpreter.kernels import Kernel


def test_one_interruption_after_another_keeps_the_state(tmp_path):
    kernel = Kernel("bash", str(tmp_path))
    began = tmp_path / "began"

    def run(code):
        _, *events = kernel.run(code, {}, {}, began.exists)
        began.unlink(missing_ok=True)
        return [event.get("text") or event["value"] for event in events]

    try:
        assert run("x=kept") == []
        for endless in [
            "while :; do : >began; sleep 0.1; done",
            ": >began; while :; do :; done",
        ] * 2:
            assert run(endless) == ["130"]
        assert run("echo $x") == ["kept\n"]
    finally:
        kernel.signal(signal.SIGKILL)
