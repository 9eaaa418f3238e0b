"""Models in torch, for the families that transformers has no class for. Only the layer pass imports them.

They compute what the publishers' code does on whole chunks of text, without a cache and without rounding activations.
Their parameters have names that their families bind.
"""
