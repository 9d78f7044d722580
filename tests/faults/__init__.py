"""A package, so that its node ends with its last test."""
