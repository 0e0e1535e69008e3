"""Writing a trained head, its model card and its output folder."""
