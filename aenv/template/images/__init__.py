"""OCI images as disks, and cold starts from them. See docs/reference/images.md.

This file imports nothing, since the CLI uses the parsers here and lacks a node's libraries.
"""
