"""These tests need tunix, and 4 CPU devices: `make test-tunix`."""

import jax

jax.config.update("jax_num_cpu_devices", 4)
