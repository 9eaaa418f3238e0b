"""PEFT LoRA adapters: reading, merging into a model, exporting and combining."""
