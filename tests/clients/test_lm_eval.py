"""lm-evaluation-harness scores a model the same through the server as through Transformers."""

import os

import datasets
import lm_eval
import numpy as np
import pytest
from lm_eval.tasks import TaskManager

from eaglejax.presets import DEFAULT_MODEL

# The right answer is the first. Some need several tokens, or tokens that split a character.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "Berlin", "Madrid"],
    "What is the capital of Iceland?": ["Reykjavík", "Tórshavn", "Malmö", "Tromsø"],
    "What is the capital of Australia?": ["Canberra", "Sydney", "Melbourne", "Perth"],
    "What is the largest city of Brazil?": ["São Paulo", "Rio de Janeiro", "Brasília", "Belém"],
    "How is Tokyo written in Japanese?": ["東京", "京都", "大阪", "北京"],
    "Which emoji shows a cat?": ["🐱", "🐶", "🚗", "🍕"],
    "Which planet is nearest to the Sun?": ["Mercury", "Venus", "Mars", "Jupiter"],
    "Which is the largest ocean?": ["The Pacific Ocean", "The Atlantic", "The Arctic", "None"],
    "What is 7 times 8?": ["56", "54", "64", "48"],
    "What is 113 minus 27?": ["86", "96", "84", "140"],
    "How many legs has a spider?": ["Eight", "Six", "Four", "Ten"],
    "At what temperature does water boil?": ["100 °C", "0 °C", "50 °C", "212 °C"],
    "What is the formula of table salt?": ["NaCl", "H2O", "CO2", "KCl"],
    "Which gas do plants take in?": ["Carbon dioxide", "Oxygen", "Helium", "Neon"],
    "Who wrote Hamlet?": ["William Shakespeare", "Charles Dickens", "Jane Austen", "Homer"],
    "Who painted the Mona Lisa?": ["Leonardo da Vinci", "Picasso", "Claude Monet", "Dürer"],
    "What is the opposite of cold?": ["Hot", "Wet", "Dark", "Slow"],
    "What do bees make?": ["Honey", "Milk", "Silk", "Bread"],
    "Why does ice float?": [
        "It is less dense than liquid water.",
        "It is colder than the air above it.",
        "It is pushed up by fish.",
        "It is heavier than liquid water.",
    ],
    "What does this print?\n\n    print(len('a  b'))\n": ["4", "3", "2", "a  b"],
}


def questions(**_):
    rows = [
        {"question": question, "choices": sorted(choices), "answer": choices[0]}
        for question, choices in QUESTIONS.items()
    ]
    return {"test": datasets.Dataset.from_list(rows)}


def evaluate(backend, **arguments):
    shared = {
        "custom_dataset": questions,
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    choice = {
        "task": "choice",
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "{{choices.index(answer)}}",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    writing = {
        "task": "writing",
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
    }
    return lm_eval.simple_evaluate(
        backend,
        arguments,
        tasks=[shared | choice, shared | writing],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )


def answers(results, task):
    return [sample["filtered_resps"] for sample in results["samples"][task]]


@pytest.fixture(scope="module")
def expected():
    return evaluate("hf", pretrained=DEFAULT_MODEL, dtype="float32", device="cpu")


@pytest.mark.parametrize(
    "arguments",
    [
        # More prompts in a request than the server's batch and queue hold.
        {"tokenizer_backend": "huggingface", "tokenizer": DEFAULT_MODEL, "batch_size": 16},
        {"tokenizer_backend": "remote", "num_concurrent": 2},
    ],
    ids=["local tokenizer", "remote tokenizer"],
)
def test_the_scores_are_transformers(url, expected, arguments):
    address = {"base_url": f"{url}/completions", "auth_token": os.environ["OPENAI_API_KEY"]}
    results = evaluate("local-completions", model="smol", max_retries=1, **address, **arguments)
    # [question, choice, (log-likelihood, whether it is the greedy answer)]
    ours, theirs = (np.array(answers(each, "choice")) for each in (results, expected))
    gap = np.abs(ours - theirs)[..., 0].max()
    print(f"\n{results['results']['choice']}; log-likelihoods differ by at most {gap:.1e}")

    assert results["results"] == expected["results"]
    assert gap < 1e-3
    assert theirs[..., 1].any()
    np.testing.assert_array_equal(ours[..., 1], theirs[..., 1])
    assert answers(results, "writing") == answers(expected, "writing")
