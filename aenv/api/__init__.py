"""The HTTP face of a node: control plane, envd and proxy."""
