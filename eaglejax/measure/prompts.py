"""A few built-in prompts, for when the user brings none."""

import random

from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.prompts import Prompt, read_question

QUESTIONS = (
    "Explain why the sky is blue in the day and red at sunset.",
    "Write a Python function that merges two sorted lists, with a docstring.",
    "A shop packs 12 pens in a box and sells 7 boxes a day. How many pens does it sell in 5 days?",
    "Write a short email asking a colleague to move a meeting to Thursday.",
    "What should I think about before getting a dog?",
    "Describe how a hash table works, and when to use one.",
    "Give me three ideas for a cheap dinner, with a line on each.",
    "Write a SQL query that finds the five customers who spent the most.",
    "A train covers 180 km in 2 hours. How far does it go in 7 hours? Show your steps.",
    "Tell a very short story about a lighthouse keeper.",
    "What is the difference between weather and climate?",
    "Summarise the causes of the First World War in one paragraph.",
)
RANDOM_PROMPTS = 40  # they vary far more than questions do


def built_in_prompts(loaded: LoadedModels) -> list[Prompt]:
    """Return `QUESTIONS` as prompts, or random tokens if the model has no tokenizer."""
    if loaded.tokenizer is not None:
        return [read_question(loaded, question) for question in QUESTIONS]
    return list(map(Prompt, random_prompts(loaded.target.config.vocab_size)))


def random_prompts(vocab_size: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(vocab_size), k=8) for _ in range(RANDOM_PROMPTS)]
