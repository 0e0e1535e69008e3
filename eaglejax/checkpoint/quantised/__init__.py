"""Load quantised checkpoints (AWQ, GPTQ, FP8, compressed-tensors), or quantise while loading.

`config` reads a `Scheme` from `config.json`, and `formats` converts the stored tensors by it.
"""
