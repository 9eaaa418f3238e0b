"""Choosing the family for a config.json."""
