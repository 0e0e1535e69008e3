"""The `vllm.grpc.engine.VllmEngine` service, by which gateways such as smg talk to vLLM."""

import asyncio
import hashlib
import io
import json
import time
import zipfile
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from grpc import StatusCode
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated import common_pb2 as common

from eaglejax.checkpoint.hub import SMALL_FILES
from eaglejax.engine.async_llm import AsyncLLM
from eaglejax.errors import EaglejaxError, check_number
from eaglejax.serve.calls import Calls
from eaglejax.serve.rpc import RpcError
from eaglejax.serve.vllm_messages import (
    chunk,
    complete,
    input_logprobs,
    read_params,
    read_token_ids,
)
from eaglejax.utils.json_config import JsonConfig

SERVICE = vllm.DESCRIPTOR.services_by_name["VllmEngine"]
ARCHIVE_CHUNK_BYTES = 64 * 2**10
FLUSH_RETRY_SECONDS = 0.05


class VllmService:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._started_at = calls, time.monotonic()
        self._version = version("eaglejax")
        self._archive: asyncio.Task[bytes] | None = None

    async def Generate(self, message: Any) -> AsyncIterator[Any]:
        llm, params = self._calls.llm, read_params(message)
        async with self._calls.run(
            partial(read_token_ids, llm, message, params),
            params,
            message.ByteSize(),
            message.request_id,
            tokenizer=llm.loaded.tokenizer if params.stop else None,  # to match stop strings
        ) as call:
            begun: set[int] = set()
            prompt_logprobs = None
            async for delta in call.deltas():
                sample, first = call.samples[delta.index], delta.index not in begun
                if not begun:
                    prompt_logprobs = input_logprobs(call.samples[0])
                begun.add(delta.index)
                if message.stream and delta.token_ids:
                    yield chunk(sample, delta, prompt_logprobs if first else None)
                if message.stream and delta.finish_reason:
                    yield complete(sample, prompt_logprobs)
            for sample in () if message.stream else call.samples:
                yield complete(sample, prompt_logprobs)

    async def Abort(self, message: Any) -> Any:
        if self._calls.started:
            await self._calls.llm.abort(message.request_ids)
        return vllm.AbortResponse()

    async def HealthCheck(self, message: Any) -> Any:
        problem = self._calls.unavailable
        return vllm.HealthCheckResponse(healthy=not problem, message=problem or "serving")

    async def FlushCache(self, message: Any) -> Any:
        check_number("timeout_s", message.timeout_s, 0)
        deadline = time.monotonic() + message.timeout_s
        while not await self._calls.llm.reset_prefix_cache():
            if not message.timeout_s:
                return common.FlushCacheResponse(success=False, message="requests are in flight")
            if time.monotonic() > deadline:
                raise RpcError(StatusCode.DEADLINE_EXCEEDED, "requests are still in flight")
            await asyncio.sleep(FLUSH_RETRY_SECONDS)
        return common.FlushCacheResponse(success=True, message="the prefix cache is empty")

    async def GetModelInfo(self, message: Any) -> Any:
        llm, name = self._calls.llm, self._calls.options.model_name
        return await asyncio.to_thread(model_info, llm, name)

    async def GetServerInfo(self, message: Any) -> Any:
        llm = self._calls.llm
        return vllm.GetServerInfoResponse(
            server_type="vllm-grpc",  # names the protocol
            active_requests=len(llm.calls),
            is_paused=bool(self._calls.unavailable),
            last_receive_timestamp=self._calls.last_arrival,
            uptime_seconds=time.monotonic() - self._started_at,
            data_parallel_size=1,
            block_size=llm.capacity.page_size,
            max_num_seqs=llm.capacity.sequences,
            model_dtype=llm.loaded.target.config.dtype,
            kv_cache_dtype="auto",
            constrained_decoding_start="first_token",
        )

    async def GetLoads(self, message: Any) -> Any:
        if message.dp_rank:
            raise EaglejaxError("dp_rank must be 0: a server is one replica")
        return vllm.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=self._version,
            dp_rank_count=1,
            loads=[scheduler_load(self._calls)],
        )

    async def GetTokenizer(self, message: Any) -> AsyncIterator[Any]:
        if (tokenizer := self._calls.llm.loaded.tokenizer) is None:
            raise RpcError(StatusCode.FAILED_PRECONDITION, "this model has no tokenizer")
        if self._archive is None:
            build = asyncio.to_thread(tokenizer_archive, tokenizer.folder)
            self._archive = asyncio.create_task(build)
        archive, digest = await asyncio.shield(self._archive), hashlib.sha256()
        for start in range(0, len(archive), ARCHIVE_CHUNK_BYTES):
            digest.update(data := archive[start : start + ARCHIVE_CHUNK_BYTES])
            last = start + len(data) == len(archive)
            yield common.GetTokenizerChunk(data=data, sha256=digest.hexdigest() if last else "")


def model_info(llm: AsyncLLM, name: str) -> Any:
    """Describe the model. It reads `config.json`, so call it off the event loop."""
    target, context = llm.loaded.target.config, llm.capacity.longest
    defaults = {k: v for k, v in llm.loaded.sampling_defaults.items() if k != "max_tokens"}
    info = vllm.GetModelInfoResponse(
        model_path=name,
        served_model_name=name,
        is_generation=True,
        max_context_length=context,
        max_req_input_len=context - 1,
        vocab_size=target.vocab_size,
        eos_token_ids=target.eos_token_ids,
        default_sampling_params_json=json.dumps(defaults) if defaults else "",
    )
    if (tokenizer := llm.loaded.tokenizer) is not None:
        config = JsonConfig.read_optional(tokenizer.folder / "config.json")
        info.model_type = config.text("model_type", "")
        info.architectures.extend(config.texts("architectures"))
        # A gateway that has no such folder asks for GetTokenizer.
        info.tokenizer_path = str(tokenizer.folder.absolute())
        info.bos_token_id = tokenizer.backend.bos_token_id or 0
        info.pad_token_id = tokenizer.backend.pad_token_id or 0
    return info


def scheduler_load(calls: Calls) -> Any:
    stats, capacity = calls.llm.stats(), calls.llm.capacity
    requests = (sample.request for call in calls.llm.calls for sample in call.unfinished)
    return vllm.SchedulerLoad(
        num_running_reqs=stats.running,
        num_waiting_reqs=stats.waiting,
        num_total_reqs=stats.running + stats.waiting,
        num_used_tokens=stats.kv_cache_tokens,
        max_total_num_tokens=capacity.pool_tokens,
        token_usage=stats.kv_cache_usage,
        utilization=stats.kv_cache_usage,
        gen_throughput=calls.metrics.counters.tokens_per_second,
        cache_hit_rate=calls.metrics.counters.cache_hit_rate,
        max_running_requests=capacity.sequences,
        # An upper bound: a prompt is looked up in the prefix cache only on admission.
        num_waiting_uncached_tokens=sum(
            request.prompt_length for request in requests if request.cached_tokens is None
        ),
    )


def tokenizer_archive(folder: Path) -> bytes:
    """Zip the tokenizer's and the model's small files, for a gateway on another machine."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in SMALL_FILES:
            if (folder / name).is_file():
                # Leave out the dates, so that replicas of one model have the same digest.
                data = (folder / name).read_bytes()
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
