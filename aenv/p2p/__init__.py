"""How nodes talk to each other: QUIC streams over iroh, calls, gossip and frames.

iroh is loaded only by way of `transport`, which a node outside a cluster never imports.
"""
