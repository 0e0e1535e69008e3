"""Load targets from the Hub or a folder, and save models in eaglejax's format. Start at `load`."""
