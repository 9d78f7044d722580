"""Commands for templates. They may import `client`, and the node's parsers of image formats."""
