import jax
import jax.numpy as jnp
import numpy as np

from eaglejax.ops.attention.layout import move_rows, write_rows

POOL = np.arange(3 * 2 * 4 * 6, dtype=np.float32).reshape(3, 2, 4, 6)


def test_write_puts_a_key_beside_its_value_and_drops_pages_past_the_end():
    keys = -np.arange(3 * 2 * 3, dtype=np.float32).reshape(3, 2, 3)
    values = keys - 100
    pool = write_rows(jnp.array(POOL), jnp.array([2, 3, 0]), jnp.array([1, 0, 3]), keys, values)

    expected = POOL.copy()
    expected[[2, 0], :, [1, 3]] = np.concatenate([keys, values], -1)[[0, 2]]
    np.testing.assert_array_equal(pool, expected)


def test_move_reads_every_row_before_it_writes_any():
    source = jnp.array([0, 1, 3]), jnp.array([3, 0, 0])
    destination = jnp.array([1, 0, 3]), jnp.array([0, 3, 0])
    pool = jax.jit(move_rows, donate_argnums=0)(jnp.array(POOL), *source, *destination)

    expected = POOL.copy()
    expected[[1, 0], :, [0, 3]] = POOL[[0, 1], :, [3, 0]]
    np.testing.assert_array_equal(pool, expected)
