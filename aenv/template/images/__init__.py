"""OCI images as disks. docs/reference/images.md describes the whole way.

Nothing is imported here, since clients use `local` and lack a node's libraries.
"""
