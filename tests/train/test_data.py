"""Outlines, shards and packing."""

from random import Random

import jax
import numpy as np

from eaglejax.train import checkpoints
from eaglejax.train.checkpoints import Checkpoints, TrainProgress
from eaglejax.train.data.conversations import Gap, draw_outlines
from eaglejax.train.data.corpus import STATE_DTYPE, Conversation, Corpus, LaneShape, batches
from eaglejax.train.evaluate import hold_out
from tests.models.folders import refused


def conversation(name, length, prompt_length=3):
    features = np.full((length, 2), name, STATE_DTYPE)
    return Conversation(np.full(length, name, np.int32), features, prompt_length, name)


def test_every_outline_has_its_words_filled_in():
    random = Random(0)
    for first, follow_up in (draw_outlines(random) for _ in range(2000)):
        texts = [part for part in first + follow_up if not isinstance(part, Gap)]
        assert not any("{" in text or "<<" in text for text in texts)


def test_a_corpus_goes_on_from_its_finished_shards(tmp_path):
    Corpus(tmp_path, "model").append([conversation(1, 5), conversation(2, 6)], seconds=2)
    (tmp_path / ".0000002.safetensors.unfinished").write_text("cut short")
    Corpus(tmp_path, "model").append([conversation(3, 7)], seconds=1)
    corpus = Corpus(tmp_path, "model")
    assert (corpus.tokens, corpus.seconds) == (18, 3)
    assert [entry.read().features[0, 0] for entry in corpus.entries] == [1, 2, 3]


def test_a_token_budget_takes_conversations_by_number_and_waits_for_gaps(tmp_path):
    corpus = Corpus(tmp_path, "model")
    corpus.append([conversation(3, 5), conversation(0, 5), Conversation.passed_over(1)], seconds=1)
    assert corpus.first(8) is None
    corpus.append([conversation(2, 5)], seconds=1)
    assert [entry.number for entry in Corpus(tmp_path, "model").first(8)] == [0, 1, 2]


def test_a_foreign_or_damaged_corpus_is_refused(tmp_path):
    Corpus(tmp_path, "model").append([conversation(1, 5)], seconds=1)
    with refused("another model"):
        Corpus(tmp_path, "other model")
    shard = tmp_path / "0000001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with refused("0000001.safetensors is damaged"):
        Corpus(tmp_path, "model")


def test_a_checkpoint_comes_back_from_a_folder_with_brackets(tmp_path):
    run = Checkpoints(tmp_path / "layers=[2,3]", "run")
    run.save([np.arange(3.0)], TrainProgress(steps=1))
    (found,), effort = run.restore([np.zeros(3)])
    assert (found.tolist(), effort.steps) == ([0, 1, 2], 1)


def test_a_checkpoint_of_another_run_or_version_is_refused(tmp_path, monkeypatch):
    arrays = [np.arange(3.0)]
    Checkpoints(tmp_path, "run").save(arrays, TrainProgress(steps=1))
    with refused("other flags"):
        Checkpoints(tmp_path, "other run").restore(arrays)
    monkeypatch.setattr(checkpoints, "FORMAT", checkpoints.FORMAT + 1)
    with refused("another version"):
        Checkpoints(tmp_path, "run").restore(arrays)


def test_packing_keeps_every_draft_row_once(tmp_path):
    corpus = Corpus(tmp_path, "model")
    corpus.append([conversation(name, 5 + name % 11) for name in range(100)], seconds=1)
    found = [
        (int(batch.tokens[lane, row]), int(batch.positions[lane, row]))
        for batch in map(jax.device_get, batches(corpus.entries, LaneShape(24, 16)))
        for lane, row in zip(batch.live.nonzero()[0], batch.rows[batch.live], strict=True)
    ]
    assert sorted(found) == [(name, t) for name in range(100) for t in range(1, 3 + name % 11)]


def test_held_out_conversations_stay_so_as_the_corpus_grows(tmp_path):
    corpus = Corpus(tmp_path, "model")
    corpus.append([conversation(name, 4 + name % 5) for name in range(200)], seconds=1)
    early_training, early_held_out = hold_out(corpus.entries[:90])
    training, held_out = hold_out(corpus.entries)
    assert set(early_held_out) < set(held_out)
    assert set(early_training) < set(training)
    assert not set(training) & set(held_out)
