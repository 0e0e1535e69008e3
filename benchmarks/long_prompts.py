"""Write five prompts of about 2,000 tokens: parts of Python's own manual, each with a request.

python -m benchmarks.long_prompts > long.jsonl
eaglejax bench --prompts long.jsonl
"""

import json
from pydoc_data.topics import topics

import typer
from transformers import AutoTokenizer

REQUESTS = {
    "compound": "Summarise the text above.",
    "specialnames": "Explain the text above to a beginner, in your own words.",
    "types": "Write three quiz questions about the text above.",
    "formatstrings": "Write a Python example of what the text above describes.",
    "debugger": "What is the text above about, and who would need it?",
}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", tokens: int = 2000):
    tokenizer = AutoTokenizer.from_pretrained(model)
    for topic, request in REQUESTS.items():
        passage = tokenizer.decode(tokenizer.encode(topics[topic])[:tokens])
        print(json.dumps({"messages": [{"role": "user", "content": f"{passage}\n\n{request}"}]}))


if __name__ == "__main__":
    typer.run(main)
