"""The sandboxes of one node: their lifecycle, and the capture and restore beneath it.

A request goes from `manager` to `sandbox` to `machine`. This package may import `vm` and `storage`.
It reaches the cluster only through `protocols`.
"""
