"""Which recurrent states are kept when conversations outnumber the snapshots."""

from random import Random

import pytest

from eaglejax import LLM, SamplingParams
from eaglejax.config import PLAIN
from eaglejax.engine import memory
from eaglejax.engine.memory import Capacity
from eaglejax.engine.request import RequestRules
from eaglejax.engine.scheduler import Scheduler
from eaglejax.engine.scheduler_output import SampledToken, StepResult
from tests.models.references import random_model, torch

PAGE, CONTEXT, ANSWER = 16, 4096, 40
THINK = [1, 2]  # a prompt ends in these, and a template that drops the thought drops them too


class Chats:
    """Conversations served by the scheduler alone. test_paging.py checks what the states hold."""

    def __init__(self, snapshots=20, at_once=1, repeats=True, system=0):
        capacity = Capacity(CONTEXT, at_once, 256, PAGE, pages=2**14, snapshots=snapshots)
        self.scheduler, self.random = Scheduler(capacity, True), Random(0)
        self.rules = RequestRules(1000, (), CONTEXT, capacity.pool_tokens, None)
        self.repeats, self.system = repeats, self.words(system)
        self.histories, self.asked = {}, {}

    def words(self, count):
        return [self.random.randrange(3, 1000) for _ in range(count)]

    def turn(self, names):
        """Give each a turn. Return the share that resumed within a page of their last prompt."""
        requests = {}
        for name in names:
            prompt = self.histories.get(name, self.system) + self.words(self.random.randint(24, 60))
            (requests[name],) = self.rules.samples(
                prompt + THINK, SamplingParams(max_tokens=ANSWER)
            )
        self.scheduler.waiting.extend(requests.values())
        while not self.scheduler.idle:
            step = self.scheduler.schedule(PLAIN)
            self.scheduler.complete(step, [self.result(each) for each in step.scheduled])
        self.cached = [request.cached_tokens for request in requests.values()]
        hits = 0
        for name, request in requests.items():
            hits += request.cached_tokens >= self.asked.get(name, CONTEXT) - PAGE - len(THINK) * 2
            self.asked[name], text = request.prompt_length, list(request.token_ids)
            shown = text[: request.prompt_length - len(THINK)] + text[-10:]
            self.histories[name] = text if self.repeats else shown
        return hits / len(requests)

    def result(self, scheduled):
        return StepResult(
            [], [SampledToken(t, 0, 1, ()) for t in self.words(scheduled.tree_size)], 0
        )

    def hit_rate(self, names, shuffled=False, settling=2, rounds=2):
        names = list(names)
        rates = [
            self.turn(self.random.sample(names, len(names)) if shuffled else names)
            for _ in range(settling + rounds)
        ]
        return sum(rates[settling:]) / rounds


@pytest.mark.parametrize(
    ("conversations", "snapshots", "at_once", "repeats", "shuffled"),
    [
        (32, 20, 1, True, False),
        (32, 20, 4, False, False),
        (32, 20, 32, True, True),
        (12, 8, 1, False, True),
        (48, 12, 8, True, False),
        (16, 16, 4, False, False),
    ],
)
def test_nearly_every_slot_gives_a_hit_in_each_round(
    conversations, snapshots, at_once, repeats, shuffled
):
    rate = Chats(snapshots, at_once, repeats).hit_rate(range(conversations), shuffled)
    assert rate * conversations >= snapshots - 1


def test_returns_to_old_conversations_do_not_keep_new_ones_out():
    chats, second_turns = Chats(snapshots=8), []
    for name in range(100):
        chats.turn([name])
        second_turns.append(chats.turn([name]))
        if name % 10 == 9:
            chats.turn([name // 10])
    assert all(second_turns)


def test_with_slots_to_spare_a_turn_resumes_after_the_last_answer():
    chats = Chats(snapshots=28)
    chats.hit_rate(range(12))
    whole = [len(chats.histories[name]) for name in range(12)]
    chats.turn(range(12))
    assert all(0 < end - hit <= PAGE + 1 for end, hit in zip(whole, chats.cached, strict=True))


def test_a_system_prompt_keeps_its_snapshot_or_gains_one_in_a_full_pool():
    chats = Chats(at_once=4, system=6 * PAGE)
    assert chats.hit_rate(range(32)) > 0.55
    assert min(chats.cached) == 6 * PAGE - 1
    chats.system = chats.words(5 * PAGE)
    for name in "abc":
        chats.turn([name])
    assert chats.cached == [5 * PAGE - 1]


@pytest.mark.parametrize(("newcomers", "rate"), [(32, 19 / 32), (4, 1)])
def test_conversations_that_end_give_up_their_slots(newcomers, rate):
    chats = Chats()
    chats.hit_rate(range(32))
    assert chats.hit_rate(range(100, 100 + newcomers)) >= rate


def test_neither_a_busy_conversation_nor_single_requests_displace_the_others():
    chats, busy, others = Chats(), [], []
    for turn in range(5 * 24):
        others.append(chats.turn([turn % 24]))
        chats.turn([f"once {turn}"])
        if turn % 4 == 0:
            busy.append(chats.turn(["busy"]))
    assert all(busy[-12:])
    assert sum(others[-24:]) >= 17


@pytest.mark.cpu_only
def test_most_turns_hit_in_an_llm_and_answer_as_without_the_cache(tmp_path, monkeypatch):
    """It has 5 snapshots for 8 conversations, so each hit is overwritten by the next snapshot."""
    monkeypatch.setattr(memory, "state_slots", lambda _, sequences, __: (sequences, 5))
    model = random_model("qwen3.5")
    model.save_pretrained(tmp_path)
    random, params = Random(0), SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    texts = [[] for _ in range(8)]
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "block_size": 4, "num_blocks": 256}
    with LLM(tmp_path, speculative_config=None, max_model_len=96, dtype="float32", **sizes) as llm:
        for _ in range(4):
            prompts = [text + random.choices(range(model.config.vocab_size), k=9) for text in texts]
            results = llm.generate([{"prompt_token_ids": each} for each in prompts], params)
            answers = [list(each.outputs[0].token_ids) for each in results]
            texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    assert sum(each.num_cached_tokens > 24 for each in results) == 5
    assert answers == model(torch.tensor(texts)).logits[:, -6:-1].argmax(-1).tolist()
