"""Virtual machines: drivers, networks, boot assets and the link to the guest."""
