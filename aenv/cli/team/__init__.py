"""Commands for sharing a cluster: teams, their keys, and the audit log."""
