"""The soak test's clients. Each call is valid, cancelled or malformed, on either gRPC service.

A fifth of each kind have a grammar. Those of the malformed calls are bad.
"""

import random
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

import grpc
from grpc import StatusCode
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from benchmarks import bad_grammars
from eaglejax import SamplingParams, StructuredOutputsParams
from eaglejax.serve import v1
from eaglejax.serve.client import request_for
from eaglejax.serve.options import MAX_MESSAGE_BYTES, MAX_SAMPLES

CANCELLED, MALFORMED, CONSTRAINED = 0.2, 0.1, 0.2
PATIENCE_SECONDS = 300
VLLM_GENERATE = "/vllm.grpc.engine.VllmEngine/Generate"


def _message(token_ids=(1,), **sampling):
    request = vllm.GenerateRequest(tokenized={"input_ids": token_ids}, sampling_params=sampling)
    return request.SerializeToString()


BAD_MESSAGES = [
    (b"\xff" * 9, StatusCode.INVALID_ARGUMENT),
    (_message([]), StatusCode.INVALID_ARGUMENT),
    (_message([2**31]), StatusCode.INVALID_ARGUMENT),
    (_message([1] * 2**20), StatusCode.INVALID_ARGUMENT),
    (_message(temperature=float("nan")), StatusCode.INVALID_ARGUMENT),
    (_message(max_tokens=0), StatusCode.INVALID_ARGUMENT),
    (_message(n=MAX_SAMPLES + 1), StatusCode.INVALID_ARGUMENT),
    (_message(logprobs=1000), StatusCode.INVALID_ARGUMENT),
    (_message(stop=["stop"] * 1000), StatusCode.INVALID_ARGUMENT),
    (_message(logit_bias={-1: 1}), StatusCode.INVALID_ARGUMENT),
    (_message(structural_tag="{}"), StatusCode.UNIMPLEMENTED),
    (_message(stop=["x" * MAX_MESSAGE_BYTES]), StatusCode.RESOURCE_EXHAUSTED),
]
BAD_GRAMMARS = [
    _message(json_schema=bad_grammars.OVERFLOWS_THE_STACK),
    _message(json_schema=bad_grammars.FAILS_AS_IF_FINISHED),
    _message(json_schema=bad_grammars.COMPILES_SLOWLY),
    _message(json_schema="{"),
    _message(regex=bad_grammars.MASKS_SLOWLY),
    _message(regex="a(?=b)"),
    _message(grammar=bad_grammars.FAILS_LATER),
    _message(grammar=bad_grammars.SLOWS_DOWN, min_tokens=200),
]


@dataclass(frozen=True)
class Case:
    token_ids: tuple[int, ...]
    max_tokens: int
    temperature: float
    top_k: int
    seed: int
    n: int
    constraint: tuple[str, object] | None = None  # a field of `StructuredOutputsParams`

    @property
    def params(self):
        form = self.constraint and StructuredOutputsParams(**dict([self.constraint]))
        return SamplingParams(**self._scalars, structured_outputs=form)

    @property
    def vllm_params(self):
        match self.constraint:
            case "json", schema:
                return self._scalars | {"json_schema": schema}
            case "choice", choices:
                return self._scalars | {"choice": {"choices": choices}}
        return self._scalars | dict([self.constraint] if self.constraint else [])

    @property
    def _scalars(self):
        return {k: v for k, v in vars(self).items() if k not in ("token_ids", "constraint")}


@dataclass
class Tally:
    calls: Counter = field(default_factory=Counter)  # by kind
    answers: Counter = field(default_factory=Counter)  # by (case, sample, token ids)
    surprises: Counter = field(default_factory=Counter)

    def __add__(self, other):
        return Tally(*map(Counter.__add__, vars(self).values(), vars(other).values()))


class SoakClient:
    """Draws the calls. A subclass makes them, and returns what went wrong, if anything did."""

    def __init__(self, address, cases, seed):
        self._address, self._cases, self._random = address, cases, random.Random(seed)
        self._tally = Tally()
        self._connect()

    def run(self, until):
        while time.monotonic() < until:
            draw, case = self._random.random(), self._random.choice(self._cases)
            act = self._malformed if draw < MALFORMED else self._finished
            act = self._cancelled if draw > 1 - CANCELLED else act
            self._tally.calls[kind := act.__name__.lstrip("_")] += 1
            self._tally.calls[f"{kind} with a grammar"] += case.constraint is not None
            if surprise := self._try(act, case):
                self._tally.surprises[f"{kind}: {surprise}"] += 1
        self._channel.close()
        return self._tally


class GrpcSoakClient(SoakClient):
    def _try(self, act, case):
        try:
            return act(case)
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"

    def _connect(self):
        """Open a connection that no other client shares, so that closing it really disconnects."""
        options = [("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.insecure_channel(self._address, options)
        self._stub = VllmEngineStub(self._channel)

    def _finished(self, case):
        way = self._random.choice(["text", "streamed", "whole"])
        answers = [[] for _ in range(case.n)]
        if way == "text":
            request = request_for({"prompt_token_ids": case.token_ids}, case.params)
            for response in v1.method(self._channel, "Generate")(request, PATIENCE_SECONDS):
                answers[response.index] += response.token_ids
        else:
            for response in self._generate(case, stream=way == "streamed"):
                if way == "whole":
                    answers[response.complete.index] += response.complete.output_ids
                else:
                    answers[response.chunk.index] += response.chunk.token_ids
        self._tally.answers.update((case, i, tuple(ids)) for i, ids in enumerate(answers))

    def _cancelled(self, case):
        """Start a call and abandon it at any stage, from the queue to the last tokens."""
        way = self._random.choice(["cancel", "deadline", "disconnect", "abort"])
        if way == "deadline":
            try:
                list(self._generate(case, timeout=self._random.uniform(0.001, 2)))
            except grpc.RpcError as error:
                if error.code() != StatusCode.DEADLINE_EXCEEDED:
                    raise
            return
        request_id = self._random.randbytes(16).hex()
        call = self._generate(case, request_id=request_id)
        time.sleep(self._random.uniform(0, 0.1))
        list(islice(call, self._random.choice([0, 1, 4])))
        if way == "abort":
            self._stub.Abort(vllm.AbortRequest(request_ids=[request_id]), PATIENCE_SECONDS)
            list(call)
        elif way == "cancel":
            call.cancel()
        else:
            self._channel.close()
            self._connect()

    def _malformed(self, case):
        data, expected = self._random.choice(BAD_MESSAGES)
        if case.constraint:
            data, expected = self._random.choice(BAD_GRAMMARS), StatusCode.INVALID_ARGUMENT
        try:
            list(self._channel.unary_stream(VLLM_GENERATE)(data, PATIENCE_SECONDS))
        except grpc.RpcError as error:
            if error.code() != expected:
                raise
            return None
        return "it was answered"

    def _generate(self, case, stream=True, timeout=PATIENCE_SECONDS, request_id=""):
        request = vllm.GenerateRequest(
            request_id=request_id,
            tokenized={"input_ids": case.token_ids},
            sampling_params=case.vllm_params,
            stream=stream,
        )
        return self._stub.Generate(request, timeout)
