"""Whatever shapes a program changes its key, and nothing else does."""

from dataclasses import fields, is_dataclass, replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from eaglejax.compile import key as environments
from eaglejax.compile.key import JAX_SETTINGS, describe, environment, source_fingerprint
from eaglejax.config import TreeShape
from eaglejax.cpu import native
from eaglejax.decode.state import Models, RoundSettings
from eaglejax.draft.ngram import NgramDrafter, WithNgram
from eaglejax.draft.registry import drafter_of
from eaglejax.engine.inputs import Size, StepInputs
from eaglejax.engine.memory import Capacity
from eaglejax.engine.programs import key_of
from eaglejax.engine.steps import PROPOSE, ROUND, VERIFY
from eaglejax.models.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from tests.goldens import golden

SETTINGS = RoundSettings(TreeShape(3, 2, 6), "auto", 16)


def variants(value):
    """Copies that differ from `value` in one field each, however deep."""
    if is_dataclass(value):
        for field in fields(value):
            for changed in variants(getattr(value, field.name)):
                yield replace(value, **{field.name: changed})
    elif isinstance(value, tuple):
        yield (*value, value[-1] if value else 1)
        yield from ((*value[:-1], last) for last in (variants(value[-1]) if value else ()))
    elif isinstance(value, bool):
        yield not value
    else:
        yield value + "x" if isinstance(value, str) else (value or 0) + 1


def key(step=VERIFY, target=None, head=None, lookup=None, settings=SETTINGS):
    drafter = WithNgram(drafter_of(head or golden().head), lookup or NgramDrafter(2, 8))
    models = Models(target or golden().target, drafter)
    return frozenset(key_of(step, Size(1, 8), models, settings, ()).items())


def with_config(model, config):
    copy = jax.tree.map(lambda weight: weight, model)
    copy.config = config
    return copy


@pytest.mark.parametrize("step", [PROPOSE, VERIFY, ROUND])
@pytest.mark.parametrize(
    ("role", "case"),
    [("target", "eagle3-original"), ("head", "eagle3-original"), ("head", "dspark-deepspec")],
)
def test_every_field_of_either_model_changes_each_region(step, role, case):
    model = getattr(golden(case), role)
    configs = [model.config, *variants(model.config)]
    assert len(configs) > len(fields(model.config)) + len(fields(model.config.layers[0]))
    keys = {key(step, **{role: with_config(model, config)}) for config in configs}
    assert len(keys) == len(configs)


def test_every_field_of_the_settings_and_of_lookup_changes_it():
    keys = [key(), *(key(settings=changed) for changed in variants(SETTINGS))]
    keys += [key(lookup=changed) for changed in variants(NgramDrafter(2, 8))]
    assert len(set(keys)) == len(keys) == 15


def test_every_field_of_each_rope_and_of_the_pool_changes_it():
    scalings = LinearScaling(2.0), Llama3Scaling(2.0, 64, 1.0, 4.0), YarnScaling(2.0, 64)
    originals = [
        StepInputs(Capacity(64, 4, 32, 16, 96, ((8, 12),)), SETTINGS.largest, 96),
        *(Rope(scaling=scaling) for scaling in scalings),
    ]
    values = [each for value in originals for each in (value, *variants(value))]
    assert len({str(describe(value=value)) for value in values}) == len(values)


def test_the_weights_dtype_counts_but_not_their_values():
    def changed(change):
        return key(target=jax.tree.map(lambda w: jax.device_put(change(w)), golden().target))

    assert changed(lambda weight: np.zeros(weight.shape, weight.dtype)) == key()
    assert changed(lambda weight: np.asarray(weight, np.float16)) != key()


def test_an_arguments_shape_dtype_and_layout_count():
    def described(shape=(4, 4), dtype="int32", axis="model", spec=("model",)):
        sharding = NamedSharding(Mesh(jax.devices()[:1], (axis,)), PartitionSpec(*spec))
        return str(describe(pool=jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)))

    keys = [
        described(),
        described(shape=(4, 8)),
        described(dtype="float32"),
        described(spec=(None, "model")),
        described(spec=()),
        described(axis="data", spec=()),
    ]
    assert len(set(keys)) == len(keys)
    assert described(spec=("model", None)) == described()


def cpu(platform="cpu", kind="cpu", version="1"):
    client = SimpleNamespace(platform_version=version)
    return SimpleNamespace(platform=platform, device_kind=kind, client=client)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        lambda patch: patch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_scoped_vmem_limit_kib=1"),
        lambda patch: patch.setitem(environments.COMPILER_OPTIONS, "cpu", {"xla_x": True}),
        lambda patch: patch.setattr(environments, "SOURCE", "edited"),
        lambda patch: patch.setattr(environments, "describe_cpu", lambda: ["no avx"]),
        lambda patch: patch.setattr(native, "available", lambda: None),
        lambda patch: patch.setattr("jax.__version__", "9"),
        lambda patch: patch.setattr("jaxlib.__version__", "9"),
        lambda patch: patch.setattr("flax.__version__", "9"),
    ],
    ids=["XLA", "libtpu", "options", "source", "CPU", "kernels", "jax", "jaxlib", "flax"],
)
def test_the_environment_counts(monkeypatch, change):
    before = environment(cpu())
    assert environment(cpu()) == before
    change(monkeypatch)
    assert environment(cpu()) != before


def test_the_device_and_jaxs_settings_count():
    keys = [environment(d) for d in (cpu(), cpu("tpu"), cpu(kind="other"), cpu(version="2"))]
    for setting in (jax.enable_x64(True), jax.default_matmul_precision("bfloat16")):
        with setting:
            keys.append(environment(cpu()))
    assert len(set(map(str, keys))) == len(keys)


@pytest.mark.skipif(not jax.__version__.startswith("0.10."), reason="later versions drop some")
def test_no_listed_setting_is_misspelt():
    assert set(JAX_SETTINGS) <= set(jax.config.values)


def test_the_source_counts_but_not_where_it_is_installed(tmp_path):
    for place, text in [("a", "x = 1"), ("b", "x = 1"), ("c", "x = 2")]:
        (tmp_path / place / "inner").mkdir(parents=True)
        (tmp_path / place / "inner/module.py").write_text(text)
    a, b, c = (source_fingerprint(tmp_path / place) for place in "abc")
    assert a == b != c
