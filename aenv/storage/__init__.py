"""Layers, stacks, the block server, and the store that holds the truth."""
