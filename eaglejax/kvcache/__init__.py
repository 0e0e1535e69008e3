"""The paged KV cache that target and head share."""
