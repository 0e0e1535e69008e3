"""The public name of `project`, the matmul that every linear layer calls."""

from eaglejax.ops.matmul import project

__all__ = ["project"]
