"""A node's HTTP API: the control plane, envd, the port proxy, and authentication.

A request goes from `server` to `router`. This package may import `template` and those below it.
"""
