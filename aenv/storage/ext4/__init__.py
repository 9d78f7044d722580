"""A reader of ext4 for hostile disks, after the kernel's Documentation/filesystems/ext4.

It does no I/O but through the function that it is given. Where the guest's kernel could take a
structure to mean something else than this reader does, it raises `UnreadableDisk`.
"""

from aenv.errors import Conflict


class UnreadableDisk(Conflict):
    """The file system is damaged, or has a feature that this reader lacks."""
