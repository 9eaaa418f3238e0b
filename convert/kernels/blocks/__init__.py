"""Encoders for the types of under 8 bits. A search fills a record, and a layout packs that into bytes."""
