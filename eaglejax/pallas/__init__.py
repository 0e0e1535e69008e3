"""Pallas kernels for TPUs and GPUs. `ops` imports one only when it lowers for that device."""
