"""Garbage collection of the store. It may import all of `storage` but `blocks`."""
