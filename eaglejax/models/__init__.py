"""Layers, the target decoder, and checkpoint loading."""
