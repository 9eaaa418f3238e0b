"""The texts that a model is calibrated and evaluated on, as chunks of token ids."""
