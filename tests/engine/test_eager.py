"""`enforce_eager`: which model runs op by op, and that nothing else changes."""

import jax
import pytest

from eaglejax import LLM, EaglejaxError, SamplingParams, generate
from eaglejax.config import Eager, SpeculativeConfig
from eaglejax.draft.eagle.drafter import EagleDrafter
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.memory import fit_capacity
from eaglejax.engine.steps import INIT_STATE, TRANSFERS
from eaglejax.models.target import Target
from tests import oracle
from tests.goldens import golden

PARAMS = SamplingParams(temperature=0, max_tokens=9)
CHAIN = {"num_speculative_tokens": 3}
# Steps of one size, since op by op each new shape compiles every operation again.
SMALL = {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 4}


def prompt():
    return golden().prompts[1]["token_ids"][:8]


def make_llm(top=False, **own):
    head = {"model": golden().folder / "head", **CHAIN, **own}
    return LLM(golden().target_folder, head, "float32", enforce_eager=top, **SMALL)


def answer(llm):
    return llm.generate({"prompt_token_ids": prompt()}, PARAMS)[0].outputs[0]


@pytest.fixture(scope="module")
def compiled():
    return answer(make_llm())


@pytest.fixture
def ran_eagerly(monkeypatch):
    """The names of the methods that computed values, rather than being traced."""
    names = set()

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(*arguments):
            result = method(*arguments)
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
                names.add(name)
            return result

        monkeypatch.setattr(owner, name, watched)

    for owner, name in [(Target, "run"), (EagleDrafter, "propose"), (EagleDrafter, "extend")]:
        watch(owner, name)
    return names


@pytest.mark.parametrize(
    ("top", "own", "eager"),
    [
        (False, None, set()),
        pytest.param(False, True, {"propose", "extend"}, marks=pytest.mark.exhaustive),
        (True, None, {"run", "propose", "extend"}),
        (True, False, {"run"}),
    ],
    ids=["neither", "drafter", "both", "target"],
)
def test_only_the_chosen_models_are_eager_and_the_answer_is_the_same(
    compiled, ran_eagerly, top, own, eager
):
    out = answer(make_llm(top, enforce_eager=own))
    assert ran_eagerly == eager
    assert out.token_ids == oracle.decode(golden().target, prompt(), PARAMS)
    assert out.accepted == compiled.accepted
    assert sum(out.accepted) > 0


def test_warm_up_compiles_nothing_of_an_eager_model(compilations):
    llm = make_llm(top=True)
    llm.warm_up()
    regions = {sought[1] for sought in compilations if isinstance(sought, tuple)}
    assert regions == {step.name for step in (INIT_STATE, *TRANSFERS)}


@pytest.mark.cpu_only
def test_the_pool_leaves_room_for_an_eager_models_copies():
    pair = LoadedModels(golden().target, golden().head, SpeculativeConfig())
    options = EngineArgs(max_num_seqs=1000)  # more than fit
    pages = fit_capacity(options, pair.models, pair.trees).pages
    assert fit_capacity(options, pair.models, pair.trees, Eager(True, True)).pages == pages // 3


def test_generate_refuses_it_rather_than_ignore_it():
    eager = {"enforce_eager": True}
    with pytest.raises(EaglejaxError, match="disable_jit"):
        generate(golden().target, golden().head, [[1]], [1], speculative_config=eager)
