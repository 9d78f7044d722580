"""`aenv bench --soak`: random operations while nodes are killed, checked against a model."""
