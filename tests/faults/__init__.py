"""Fault injection on a real node. It is a package so that the node stops after its last test."""
