"""One of two processes, with two devices each. `test_processes.py` starts them."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np

import eaglejax
from tests.sharding.meshes import prompts, rollout


def main(port, index, models, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    # The model axis crosses the processes, so that neither holds a whole weight.
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "data"))
    target = eaglejax.load_target(models / "target", mesh=mesh)
    assert not target.embed_tokens.weight[...].is_fully_addressable
    eaglejax.save(eaglejax.load_head(models / "head", target), folder / "head")
    head = eaglejax.load_head(folder / "head", target)
    prompt_ids = jax.device_put(prompts(), jax.NamedSharding(mesh, jax.P("data")))
    out = jax.device_get(rollout(target, head, prompt_ids))
    (folder / f"{index}.pickle").write_bytes(pickle.dumps(out))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *map(Path, sys.argv[3:]))
