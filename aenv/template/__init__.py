"""Templates: their names and tags, and the builds, images and boots that make them.

This package may import `cluster` and the packages below that.
"""
