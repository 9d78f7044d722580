from aenv.vm.drivers.base import MAX_EXCERPT, explain_panic

OOPS = (
    "[    1.2] Oops: int3: 0000 [#1] PREEMPT SMP NOPTI\r\n"
    "[    1.2] CPU: 1 UID: 0 PID: 0 Comm: swapper/1\r\n"
    "[    1.2] RIP: 0010:free_memory+0x5/0x30\r\n"
    "[    1.3] RIP: 0010:default_idle+0xf/0x20\r\n"
)
FATAL = "Kernel panic - not syncing: Fatal exception in interrupt"


def test_a_fatal_exception_is_quoted_with_its_kind_and_place():
    assert explain_panic(f"{OOPS}[    1.4] {FATAL}\r\nRebooting") == (
        "panic",
        f"{FATAL} (Oops: int3: 0000 [#1] PREEMPT SMP NOPTI; RIP: 0010:free_memory+0x5/0x30)",
    )


def test_an_oops_that_the_guest_survived_is_left_out():
    line = "Kernel panic - not syncing: System is deadlocked on memory"
    assert explain_panic(OOPS + line) == ("out_of_memory", line)
    assert explain_panic(OOPS) is None


def test_the_quote_is_bounded():
    _, quote = explain_panic(f"Oops: {'x' * 60_000}\n{FATAL}")
    assert len(quote) == MAX_EXCERPT
