"""Building templates: steps run in a machine, and each costly one is cached as a snapshot."""
