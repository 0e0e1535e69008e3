import jax


def compile_for(mesh, function, *arguments, **jit_options):
    sharding = jax.NamedSharding(mesh, jax.P())
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(function, **jit_options).trace(*placed)
        return traced.lower(lowering_platforms=("tpu",)).compile()
