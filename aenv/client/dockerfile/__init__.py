"""The Dockerfile front end: parsing, and the build context. It imports only `errors`."""
