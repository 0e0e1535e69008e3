"""Training a head: corpus, loss, loop and export."""
