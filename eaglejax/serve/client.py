"""A small gRPC client for the `eaglejax.v1` service. It does not import JAX."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import grpc

from eaglejax.engine.params import SamplingParams, stop_strings
from eaglejax.errors import EaglejaxError, one_line
from eaglejax.serve import v1
from eaglejax.serve.options import check_api_key
from eaglejax.tokenizer.chat_template import Message, Tool, normalised, text_parts
from eaglejax.utils.textfiles import read_text

Prompt = str | Mapping[str, Any] | Sequence[Message]

# Sent only if changed, since an older server refuses a field that it does not know.
NEWER_SWITCHES = ("skip_special_tokens", "include_stop_str_in_output")


class Client:
    """A blocking client, which threads may share.

    `address` is `host:port`, or `grpcs://host:port` for TLS. A request that the server finds
    invalid raises `EaglejaxError`; any other status raises `grpc.RpcError`.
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
        """Return the server's `DescribeResponse`."""
        return self._endpoint.describe(self._channel, timeout)

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        enable_thinking: bool | None = None,
        tools: Sequence[Tool] | None = None,
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> Iterator[Any]:
        """Yield a `GenerateResponse` for each round. Leaving the loop cancels the call.

        The prompt is text, a list of messages, or `{"prompt_token_ids": [...]}`.
        """
        options = {"enable_thinking": enable_thinking, "tools": tools, "cache_salt": cache_salt}
        return self._responses(request_for(prompt, sampling_params, **options), timeout)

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


class Endpoint:
    """A server's address, with the API key and TLS credentials that it needs."""

    def __init__(
        self,
        address: str,
        api_key: str | None = None,
        ssl_ca_certs: str | os.PathLike[str] | None = None,
    ) -> None:
        if api_key is not None:
            check_api_key(api_key)
        self.metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._credentials = _credentials(address, ssl_ca_certs)
        self._target = address.removeprefix("grpcs://").removeprefix("grpc://")

    def connect(self, api: Any) -> Any:
        """Open a channel. `api` is the module `grpc` or `grpc.aio`."""
        if self._credentials is None:
            return api.insecure_channel(self._target)
        return api.secure_channel(self._target, self._credentials)

    def describe(self, channel: Any, timeout: float | None = None) -> Any:
        describe = v1.method(channel, "Describe")
        return describe(v1.DescribeRequest(), timeout=timeout, metadata=self.metadata)


def _credentials(address: str, ca_certs: str | os.PathLike[str] | None) -> Any:
    if not address.startswith("grpcs://"):
        if ca_certs is not None:
            raise EaglejaxError("ssl_ca_certs is for TLS: begin the address with grpcs://")
        return None
    if ca_certs is None:
        return grpc.ssl_channel_credentials()
    if "-----BEGIN CERTIFICATE-----" not in (trusted := read_text(Path(ca_certs))):
        raise EaglejaxError(f"{ca_certs} holds no PEM certificate")
    return grpc.ssl_channel_credentials(trusted.encode())


def request_for(prompt: Prompt, params: SamplingParams | None, **options: Any) -> Any:
    """Build a `GenerateRequest`. `options` are its other fields; None leaves one unset."""
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "messages": prompt}
    fields = {**prompt, **{name: value for name, value in options.items() if value is not None}}
    try:
        if "messages" in fields:
            fields["messages"] = list(map(_message, normalised(given := fields["messages"]), given))
        return v1.GenerateRequest(
            **_with_json(fields, "tools"), sampling_params=params and _params_message(params)
        )
    except (TypeError, ValueError) as error:
        raise EaglejaxError(f"the request cannot be sent: {one_line(error)}") from error


def _message(message: dict[str, Any], given: Message) -> dict[str, Any]:
    if len(parts := text_parts(given)) > 1:  # the template may have its own way to join them
        message |= {"content": "", "content_json": json.dumps(parts)}
    if "tool_calls" in message:  # as given, since a template may write the arguments' own text
        message["tool_calls"] = given["tool_calls"]
    message.pop("reasoning", None)  # which `reasoning_content` repeats
    # OpenAI's replies carry empty fields, such as `annotations`, that the wire has no place for.
    return _with_json({key: value for key, value in message.items() if value != []}, "tool_calls")


def _with_json(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """Replace the field `name` with `<name>_json`, which holds it as JSON text."""
    value = fields.pop(name, None)
    return fields if value is None else fields | {f"{name}_json": json.dumps(value)}


def _params_message(params: SamplingParams) -> Any:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"expected SamplingParams, not {type(params).__name__}")
    if params.logprobs is not None or params.prompt_logprobs is not None:
        raise ValueError("log-probabilities come only from the VllmEngine service")
    unset = {name: getattr(SamplingParams, name) for name in NEWER_SWITCHES}
    fields = {name: value for name, value in vars(params).items() if value is not unset.get(name)}
    if (constraint := params.structured_outputs) is not None:
        schema = None if constraint.json is None else constraint.as_grammar().text
        fields["structured_outputs"] = vars(constraint) | {"json": schema}
    fields |= {"stop": stop_strings(params), "seed": _signed(params.seed)}
    return v1.SamplingParams(**fields)


def _signed(seed: int | None) -> int | None:
    """Convert a seed to an int64 with the same 64 bits, which are all that the engine reads."""
    if seed == 2**64 - 1:
        raise ValueError(f"on the wire, seed {seed} would be -1, which means none")
    return seed if seed is None or seed < 2**63 else int(seed) - 2**64
