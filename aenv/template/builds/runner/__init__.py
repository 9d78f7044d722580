"""The program that runs a Dockerfile's steps. It runs in a build machine, never on the node.

That machine has Debian's Python, and only those modules of aenv that `build_machines` copies in.
"""
