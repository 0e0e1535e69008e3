"""The compile cache, which keeps the engine's programs between runs, and XLA's options."""
