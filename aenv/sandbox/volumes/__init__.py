"""Volumes: disks that outlive sandboxes. docs/internals/volumes.md describes how they work."""
