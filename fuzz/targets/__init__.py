"""Each module has `check(data)`, which raises if that input shows a fault.

To refuse an input with the error that the parser's callers expect is no fault.
"""
