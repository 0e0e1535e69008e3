"""Native C++ kernels that make a few tokens cost a CPU little more than one, and their calls."""
