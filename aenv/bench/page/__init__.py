"""The page that `aenv bench --report` writes: Markdown to paste into an issue as it is."""
