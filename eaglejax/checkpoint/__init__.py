"""Reading a target from the Hub or a folder, and saving models in eaglejax's own format."""
