"""A package, so that its modules share one cluster, which ends with the last of them."""
