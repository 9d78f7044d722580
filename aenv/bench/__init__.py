"""`aenv bench`: measures a real node through the E2B SDK, against a bare VMM doing the same.

It may import any package but `cli`, and only `cli` imports it.
"""
