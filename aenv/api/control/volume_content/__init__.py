"""What the routes of a volume's files are made of: paths, entries, and tar archives."""
