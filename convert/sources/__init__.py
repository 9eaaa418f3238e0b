"""Checkpoints as they are stored: files, shards and number formats, read as named float matrices."""
