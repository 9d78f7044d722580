"""What is stored and how: stores, records, layers, the block server, and garbage collection.

It may import the top-level modules, such as `config` and `tasks`, and no other package.
"""
