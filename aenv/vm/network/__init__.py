"""Networks for guests. Of `vm`, this imports only `linux` and `isolation`.

    guest ── tap0 ── slot ── veth ── hub ── veth ── host
          └─ tap1 ─┘

Each sandbox has a slot, which is a network namespace of its own. The slots of a node meet in the
hub, another namespace, so the host gains one link however many sandboxes run. All are held by
descriptor alone, so the kernel removes them when the node ends.
"""
