"""Each module has `check(data)`, which raises if that input shows a bug.

Refusing an input with the error that the parser's callers expect is not a bug.
"""
