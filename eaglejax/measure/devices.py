"""The accelerators that `eaglejax compile` can target from a machine that has none."""

import importlib.util
import os
from dataclasses import dataclass
from typing import Any

from eaglejax.errors import EaglejaxError, unknown_name

GIB = 2**30
JAX_SHARE = 0.75  # what JAX takes of a GPU, by default

# Without the first, libtpu asks a cloud metadata server what it is running on.
NO_DEVICE_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "JAX_PLATFORMS": "cpu",
}


@dataclass(frozen=True)
class Accelerator:
    """One JAX device, at its maker's peak rates."""

    platform: str
    memory: int  # that programs may use
    bytes_per_second: float
    flops_per_second: float  # in `dtype`
    topologies: dict[int, str]  # by the number of devices
    description: str | None = None  # what XLA would otherwise ask a GPU about itself
    dtype: str = "bfloat16"  # the one that "auto" means, if the model allows


@dataclass(frozen=True)
class Card:
    """An NVIDIA GPU's published specifications."""

    name: str
    capability: tuple[int, int]
    gib: float
    bytes_per_second: float
    flops_per_second: float
    cores: int
    ghz: float
    lanes: int  # per core, as are `threads` and `shared_kib`
    threads: int
    shared_kib: int
    cache_mib: int

    def accelerator(self) -> Accelerator:
        return Accelerator(
            "cuda",
            int(self.gib * GIB * JAX_SHARE),
            self.bytes_per_second,
            self.flops_per_second,
            topologies={count: f"1x1x{count}" for count in (1, 2, 4, 8)},
            description=self._description(),
            dtype="bfloat16" if self.capability >= (8, 0) else "float16",
        )

    def _description(self) -> str:
        major, minor = self.capability
        reserved_kib = 1 if major >= 8 else 0
        return f"""
            gpu_device_info {{
              threads_per_block_limit: 1024 threads_per_warp: 32
              threads_per_core_limit: {self.threads} shared_memory_per_block: 49152
              shared_memory_per_block_optin: {(self.shared_kib - reserved_kib) * 1024}
              shared_memory_per_core: {self.shared_kib * 1024}
              core_count: {self.cores} fpus_per_core: {self.lanes} clock_rate_ghz: {self.ghz}
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
              memory_bandwidth: {self.bytes_per_second:.0f} l2_cache_size: {self.cache_mib * 2**20}
              device_memory_size: {self.gib * GIB:.0f}
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
              cuda_compute_capability {{ major: {major} minor: {minor} }}
            }}
            platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 4 }}
            device_description_str: "{self.name}"
        """


def _slices(name: str, *shapes: str, smallest: int = 4) -> dict[int, str]:
    return {smallest * 2**place: f"{name}:{shape}" for place, shape in enumerate(shapes)}


_FLAT, _CUBIC = ("2x2", "2x4", "4x4", "4x8"), ("2x2x1", "2x2x2", "2x2x4", "2x4x4")
_CARDS = {
    "t4": Card("Tesla T4", (7, 5), 14.7, 320e9, 65e12, 40, 1.59, 64, 1024, 64, 4),
    "l4": Card("NVIDIA L4", (8, 9), 22, 300e9, 121e12, 58, 2.04, 128, 1536, 100, 48),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 79, 2039e9, 312e12, 108, 1.41, 64, 2048, 164, 40),
    "h100": Card(
        "NVIDIA H100 80GB HBM3", (9, 0), 79, 3350e9, 989e12, 132, 1.98, 128, 2048, 228, 50
    ),
}

ACCELERATORS = {
    "v5e": Accelerator("tpu", 63 * GIB // 4, 819e9, 197e12, _slices("v5e", *_FLAT)),
    "v5p": Accelerator("tpu", 95 * GIB, 2765e9, 459e12, _slices("v5p", *_CUBIC)),
    "v6e": Accelerator("tpu", 125 * GIB // 4, 1640e9, 918e12, _slices("v6e", *_FLAT)),
    # A chip is two devices.
    "tpu7x": Accelerator("tpu", 94 * GIB, 3690e9, 1153e12, _slices("tpu7x", *_CUBIC, smallest=8)),
    **{name: card.accelerator() for name, card in _CARDS.items()},
}


def accelerator(name: str) -> Accelerator:
    if name.lower() not in ACCELERATORS:
        raise unknown_name("device", name, ACCELERATORS)
    return ACCELERATORS[name.lower()]


def hide_accelerators() -> None:
    """Keep this process off any real accelerator. Call it before JAX starts a back end."""
    os.environ.update(NO_DEVICE_ENVIRONMENT)
    import jax

    jax.config.update("jax_platforms", "cpu")


def compile_only_devices(kind: Accelerator, count: int) -> list[Any]:
    """Return `count` devices that can be compiled for, but that run nothing."""
    extra, plugin = ("tpu", "libtpu") if kind.platform == "tpu" else ("cuda", "jax_plugins")
    if importlib.util.find_spec(plugin) is None:
        raise EaglejaxError(
            f"the compiler for this device is not installed: install eaglejax's `{extra}` extra, "
            "in an environment of its own"
        )
    if count > max(kind.topologies):
        raise EaglejaxError(f"at most {max(kind.topologies)} of this device can be compiled for")
    hide_accelerators()
    import jax
    from jax.experimental.topologies import get_topology_desc

    jax.devices()  # registers the plugins
    shape = next(shape for size, shape in kind.topologies.items() if size >= count)
    if kind.platform == "cuda":
        found = get_topology_desc("gpu", "cuda", target_config=kind.description, topology=shape)
        return found.devices[:count]
    try:
        return get_topology_desc(shape, "tpu").devices[:count]
    except jax.errors.JaxRuntimeError as error:
        if "ABORTED" not in str(error):
            raise
        raise EaglejaxError("another process is using libtpu, which serves only one") from error
