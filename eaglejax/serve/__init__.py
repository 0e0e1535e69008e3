"""The gRPC server, and a client for it."""
