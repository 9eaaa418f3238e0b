"""Models on the Hugging Face Hub: downloaded, cached, or read by ranges."""
