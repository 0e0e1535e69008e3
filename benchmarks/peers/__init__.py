"""A benchmark of eaglejax against llama.cpp and transformers, each in its own process."""
