"""Makes a node's diffs: gets both disks ready, and has a confined process read them."""
