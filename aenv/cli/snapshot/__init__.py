"""Commands for snapshots and their lineage. They may import `client`."""
