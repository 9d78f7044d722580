"""Object stores, in a directory or in S3, behind one protocol. They import no other storage."""
