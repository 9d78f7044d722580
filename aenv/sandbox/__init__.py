"""Sandboxes: their lifecycle, and the capture and restore beneath it."""
