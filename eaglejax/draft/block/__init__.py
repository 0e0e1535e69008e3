"""DFlash and DSpark heads, which draft a whole block of tokens in one pass."""
