"""How nodes talk to each other: QUIC streams over iroh, remote calls, gossip and frames.

It may import `vm` and `storage`. Only `transport.endpoint` loads iroh, and a lone node never does.
"""
