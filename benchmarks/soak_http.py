"""The soak test's client of OpenAI's API."""

import json
import time
from http.client import HTTPConnection, HTTPException
from itertools import islice
from urllib.parse import urlsplit

from benchmarks import bad_grammars
from benchmarks.soak_clients import PATIENCE_SECONDS, SoakClient
from eaglejax.serve.options import MAX_MESSAGE_BYTES, MAX_SAMPLES

MODEL = "soak"
COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
# Stated in each request, since the model's own defaults would apply, and not in the solo runs.
SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
QUESTION = "Tell me a story."


def _body(**fields):
    return json.dumps({"model": MODEL, "prompt": [1]} | fields).encode()


def _constrained(min_tokens=0, **form):
    return _body(structured_outputs=form, min_tokens=min_tokens, max_tokens=256)


BAD_BODIES = [
    (b"\xff" * 9, 400),
    (b"[" * 100_000, 400),
    (_body(prompt=[]), 400),
    (_body(prompt=[2**31]), 400),
    (_body(prompt=[1] * 2**20), 400),
    (_body(temperature=float("nan")), 400),
    (_body(max_tokens=-1), 400),
    (_body(n=MAX_SAMPLES + 1), 400),
    (_body(logprobs=1000), 400),
    (_body(stop=["stop"] * 1000), 400),
    (_body(logit_bias={"-1": 1}), 400),
    (_body(no_such_field=1), 400),
    (_body(model="another"), 404),
    (_body(stop=["x" * MAX_MESSAGE_BYTES]), 413),
]
BAD_GRAMMARS = [
    _constrained(json=bad_grammars.OVERFLOWS_THE_STACK),
    _constrained(json=bad_grammars.FAILS_AS_IF_FINISHED),
    _constrained(json=bad_grammars.COMPILES_SLOWLY),
    _constrained(json="{"),
    _constrained(regex=bad_grammars.MASKS_SLOWLY),
    _constrained(regex="a(?=b)"),
    _constrained(grammar=bad_grammars.FAILS_LATER),
    _constrained(grammar=bad_grammars.SLOWS_DOWN, min_tokens=200),
]


class HttpSoakClient(SoakClient):
    """Keeps its connection alive between calls. After a `close`, the next call opens another."""

    def _connect(self):
        self._channel = HTTPConnection(urlsplit(self._address).netloc, timeout=PATIENCE_SECONDS)

    def _try(self, act, case):
        try:
            return act(case)
        except (OSError, HTTPException) as error:
            self._channel.close()
            return repr(error)

    def _finished(self, case):
        stream = self._random.random() < 2 / 3
        self._post(COMPLETIONS, _completion(case, stream))
        reply, answers = self._reply(), [[] for _ in range(case.n)]
        for chunk in _events(reply) if stream else [json.load(reply)]:
            for choice in chunk["choices"]:
                answers[choice["index"]] += choice["token_ids"]
        self._tally.answers.update((case, i, tuple(ids)) for i, ids in enumerate(answers))

    def _cancelled(self, case):
        """Hang up at any stage of any route, from within the body to the last tokens."""
        way = self._random.choice(["in the body", "whole", "streamed", "streamed"])
        shared = {"model": MODEL, "stream": way == "streamed"}
        chat = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": case.max_tokens}
        response = {"input": QUESTION, "max_output_tokens": case.max_tokens, "store": False}
        bodies = {CHAT: chat, RESPONSES: response, COMPLETIONS: _completion(case, shared["stream"])}
        route = self._random.choice([COMPLETIONS, *bodies])
        self._post(route, bodies[route] | shared, missing=way == "in the body")
        time.sleep(self._random.uniform(0, 2 if way == "whole" else 0.1))
        if way == "streamed" and (events := self._random.choice([0, 1, 4])):
            with self._reply() as reply:
                list(islice(_events(reply), events))
        self._channel.close()

    def _malformed(self, case):
        body, expected = self._random.choice(BAD_BODIES)
        if case.constraint:
            body, expected = self._random.choice(BAD_GRAMMARS), 400
        self._post(COMPLETIONS, body)
        return None if "error" in json.load(self._reply(expected)) else "it gave no error"

    def _post(self, route, body, missing=0):
        """Send a request, less the last `missing` bytes."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json", "content-length": len(body)}
        self._channel.request("POST", route, body[: len(body) - missing], headers)

    def _reply(self, expected=200):
        if (reply := self._channel.getresponse()).status != expected:
            raise HTTPException(f"{reply.status}, not {expected}: {reply.read()[:200]}")
        return reply


def _completion(case, stream):
    fields = {name: getattr(case.params, name) for name in (*SAMPLING, "n")}
    if case.constraint:
        fields["structured_outputs"] = dict([case.constraint])
    own = {"model": MODEL, "prompt": case.token_ids, "stream": stream, "return_token_ids": True}
    return own | fields


def _events(reply):
    for line in reply:
        if line.startswith(b"data: {"):
            if (event := json.loads(line.removeprefix(b"data: "))).get("error"):
                raise HTTPException(event["error"])
            yield event
