"""Multi-token prediction (MTP) layers, which are trained and stored with their target."""
