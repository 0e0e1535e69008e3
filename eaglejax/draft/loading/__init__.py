"""Finding, reading, checking and saving the checkpoints of draft heads."""
