"""EAGLE heads, which draft a tree one level at a time, and P-EAGLE."""
