"""Encoders for the types of under 8 bits: K-quants, I-quants, and the legacy quants Q4_0 to Q5_1.

The terms are ggml's (ggml-common.h). A *super-block* is 256 weights, and a *sub-block* is 16 or 32 of them. A weight
decodes as scale * level + min, with the scale and the min of its sub-block. Those are stored as small integers, the
*sub-block scale* and *sub-block min* (`sub_scale`, `sub_min`), which multiply the super-block's F16 `d` and `dmin`.

The legacy quants and IQ4_NL have no super-blocks: each block of 32 has an F16 scale, and perhaps a min, of its own.
Here eight such blocks count as the sub-blocks of one super-block, so that the same search serves.

A search takes a tile of super-blocks and fills a record, which is then packed into the type's bytes.
"""
