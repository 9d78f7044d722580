"""The egress gateway: what a firewall cannot do for a sandbox, because it sees only addresses.

    guest ── tap0 ──► gateway ── uplink ──► hub ──► host ──► server, or SOCKS5 proxy

It runs in the sandbox's worker, with its sockets in the sandbox's slot. So the connections that it
makes pass the hub's and the host's rules, like the guest's own. Only a sandbox with domains, header
rules or a proxy has one.
"""
