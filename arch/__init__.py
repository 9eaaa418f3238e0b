"""What each model family is: typed config, KV metadata, replacement table and repackers. No file I/O."""
