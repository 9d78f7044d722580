"""Many nodes as one: leases, ownership, scheduling, migration, failover and forwarding.

A lone node runs this code too, with no peers. It may import `sandbox` and the packages below that.
"""
