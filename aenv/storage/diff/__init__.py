"""Compares the file systems on two disks, and writes the result as a list, a patch or an archive.

No I/O. docs/internals/diff.md says why its cost follows the change, and why it misses nothing.
"""
