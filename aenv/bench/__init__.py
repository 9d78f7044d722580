"""`aenv bench`: a real node through the real SDK, in turns with the bare VMM doing the same."""
