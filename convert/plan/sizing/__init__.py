"""--target-size: the type for each tensor that harms the predictions least, within a size."""
