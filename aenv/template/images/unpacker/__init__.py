"""The child process that writes one layer of an image onto an ext4 disk.

It starts once per layer, so it imports neither Trio nor pydantic.
"""
