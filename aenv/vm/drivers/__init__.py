"""Firecracker and QEMU, behind the interface in `base`. May import the rest of `vm`."""
