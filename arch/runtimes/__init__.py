"""What llama.cpp and other runtimes ask of a GGUF file, whoever wrote it."""
