"""Compiled programs that outlive the process: their keys, and the folder that keeps them."""
