"""Authenticated QUIC streams between nodes. Imports neither `gossip` nor `frames`."""
