"""A node of several processes. docs/internals/workers.md says how they share the work.

Each runs the same components. The modules here stand in for the parts that exist once for the
node, which the main process has, and send each request to the process that it is for.
"""
