"""A live process in a guest, which shows whether its memory was kept."""

# The count is nowhere but in this process's memory.
COUNTER = """
mkfifo /tmp/ask /tmp/answer; echo ready
for ((count = 1; ; count++)); do read < /tmp/ask; echo $count > /tmp/answer; done
"""
COUNT = "echo > /tmp/ask; read count < /tmp/answer; echo $count"


def start_counter(sandbox):
    handle = sandbox.commands.run(COUNTER, background=True, timeout=0)
    next(iter(handle))
    handle.disconnect()
    return handle.pid
