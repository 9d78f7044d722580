"""Commands for volumes, their versions and their files. They may import `client`."""
