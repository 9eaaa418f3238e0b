"""What a family is written with: its config, parts, outputs and the facts that it declares."""
