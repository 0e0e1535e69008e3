"""A small client for `eaglejax.v1`. It does not import JAX."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import grpc

from eaglejax.engine.params import SamplingParams, stop_strings
from eaglejax.errors import EaglejaxError, one_line
from eaglejax.models.tokenizer import check_messages
from eaglejax.serve import v1
from eaglejax.serve.endpoint import Endpoint

Prompt = str | Mapping[str, Any] | Sequence[Mapping[str, str]]


class Client:
    """`address` is `host:port`, or `grpcs://host:port` for TLS. Threads may share a client.

    A request that the server finds wrong raises `EaglejaxError`; any other status, `grpc.RpcError`.
    """

    def __init__(
        self,
        address: str,
        api_key: str | None = None,
        ssl_ca_certs: str | os.PathLike[str] | None = None,
    ) -> None:
        self._endpoint = Endpoint(address, api_key, ssl_ca_certs)
        self._channel = self._endpoint.connect(grpc)
        self._generate = v1.method(self._channel, "Generate")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def describe(self, timeout: float | None = None) -> Any:
        """The server's `DescribeResponse`."""
        return self._endpoint.describe(self._channel, timeout)

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        enable_thinking: bool | None = None,
        timeout: float | None = None,
    ) -> Iterator[Any]:
        """A `GenerateResponse` for each round. Leaving the loop cancels the call.

        The prompt is text, a list of messages, or `{"prompt_token_ids": [...]}`.
        """
        return self._responses(request_for(prompt, sampling_params, enable_thinking), timeout)

    def _responses(self, request: Any, timeout: float | None) -> Iterator[Any]:
        call = self._generate(request, timeout=timeout, metadata=self._endpoint.metadata)
        try:
            yield from call
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise EaglejaxError(error.details()) from None
            raise
        finally:
            call.cancel()


def request_for(
    prompt: Prompt, params: SamplingParams | None, enable_thinking: bool | None = None
) -> Any:
    try:
        return v1.GenerateRequest(
            **_prompt_fields(prompt),
            sampling_params=params and _params_message(params),
            enable_thinking=enable_thinking,
        )
    except (TypeError, ValueError) as error:
        raise EaglejaxError(f"the request cannot be sent: {one_line(error)}") from error


def _prompt_fields(prompt: Prompt) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, Mapping):
        return prompt
    check_messages(prompt)  # on the wire, a missing content would be an empty one
    return {"messages": prompt}


def _params_message(params: SamplingParams) -> Any:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"expected SamplingParams, not {type(params).__name__}")
    if params.logprobs is not None or params.prompt_logprobs is not None:
        raise ValueError("log-probabilities come only from the VllmEngine service")
    stated = {name: value for name, value in asdict(params).items() if value is not None}
    seed = None if params.seed is None else params.seed % 2**64  # as the engine does
    return v1.SamplingParams(**stated | {"stop": stop_strings(params), "seed": seed})
