"""The gossip that spreads each node's load and layers. No I/O: it imports only `p2p.wire`."""
