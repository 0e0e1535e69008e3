"""Runs another platform's forms of sampling and drafting on the device at hand."""

import inspect
from contextlib import contextmanager
from unittest import mock

import jax

PLAIN_JAX = "eaglejax.sampling", "eaglejax.draft", "eaglejax.decode"  # packages with no kernels


@contextmanager
def forms_of(platform):
    original = jax.lax.platform_dependent

    def choose(*arguments, **forms):
        if not inspect.currentframe().f_back.f_globals["__name__"].startswith(PLAIN_JAX):
            return original(*arguments, **forms)
        return forms.get(platform, forms["default"])(*arguments)

    jax.clear_caches()
    with mock.patch.object(jax.lax, "platform_dependent", choose):
        yield
    jax.clear_caches()
