"""The layer format, and the stacks and COW disks made of layers. It may import `stores`."""
