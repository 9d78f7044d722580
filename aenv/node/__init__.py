"""The node's process: it builds every part, and runs the tree of their tasks.

It may import `api` and the packages below that.
"""
