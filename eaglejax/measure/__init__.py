"""The measurements behind the `bench`, `check` and `compile` commands."""
