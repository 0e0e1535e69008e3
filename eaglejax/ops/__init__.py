"""The operations that layers call: attention, matmul and MoE. Each picks its own kernel."""
