"""What a gateway asks about the model, the load and the tokenizer.

`vllm.grpc.engine.VllmEngine`, the protocol that the smg gateway speaks to vLLM.
"""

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
from eaglejax.engine.engine import Engine
from eaglejax.errors import EaglejaxError, check_number
from eaglejax.serve import vllm_messages
from eaglejax.serve.calls import Calls
from eaglejax.serve.metrics import cache_usage
from eaglejax.serve.rpc import RpcError
from eaglejax.serve.vllm_messages import read_params, read_requests
from eaglejax.utils.json_config import JsonConfig


def model_info(engine: Engine, name: str) -> Any:
    """Reads a file."""
    rules, context = engine.rules, engine.scheduler.capacity.longest
    defaults = {k: v for k, v in engine.pair.sampling_defaults.items() if k != "max_tokens"}
    info = vllm.GetModelInfoResponse(
        model_path=name,
        served_model_name=name,
        is_generation=True,
        max_context_length=context,
        max_req_input_len=context - 1,
        vocab_size=rules.vocab_size,
        eos_token_ids=rules.eos_ids,
        default_sampling_params_json=json.dumps(defaults) if defaults else "",
    )
    if (tokenizer := rules.tokenizer) is not None:
        config = JsonConfig.read_optional(tokenizer.folder / "config.json")
        info.model_type = config.text("model_type", "")
        info.architectures.extend(config.texts("architectures"))
        # A gateway that has no such folder asks for GetTokenizer.
        info.tokenizer_path = str(tokenizer.folder.absolute())
        info.bos_token_id = tokenizer.backend.bos_token_id or 0
        info.pad_token_id = tokenizer.backend.pad_token_id or 0
    return info


def scheduler_load(calls: Calls) -> Any:
    scheduler, usage = calls.engine.scheduler, cache_usage(calls.engine)
    requests = (sample.request for call in calls.open for sample in call.unfinished)
    running, waiting = len(scheduler.running), scheduler.queued
    return vllm.SchedulerLoad(
        num_running_reqs=running,
        num_waiting_reqs=waiting,
        num_total_reqs=running + waiting,
        num_used_tokens=scheduler.kv_manager.used_pages[0] * scheduler.capacity.page_size,
        max_total_num_tokens=scheduler.capacity.pool_tokens,
        token_usage=usage,
        utilization=usage,
        gen_throughput=calls.metrics.tokens_per_second,
        cache_hit_rate=calls.metrics.cache_hit_rate,
        max_running_requests=scheduler.capacity.sequences,
        # The most it can be: a prompt meets the cache only when it is admitted.
        num_waiting_uncached_tokens=sum(
            request.prompt_length for request in requests if request.cached_tokens is None
        ),
    )


def tokenizer_archive(folder: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in SMALL_FILES:
            if (folder / name).is_file():
                # With no dates in it, replicas of one model give one fingerprint.
                data = (folder / name).read_bytes()
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


SERVICE = vllm.DESCRIPTOR.services_by_name["VllmEngine"]
ARCHIVE_CHUNK_BYTES = 64 * 2**10
FLUSH_RETRY_SECONDS = 0.05


class VllmService:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._started_at = calls, time.monotonic()
        self._version = version("eaglejax")
        self._archive: asyncio.Task[bytes] | None = None

    async def Generate(self, message: Any) -> AsyncIterator[Any]:
        engine, params = self._calls.engine, read_params(message)
        read = partial(read_requests, engine, message, params)
        async with self._calls.run(message.request_id, params, message.ByteSize(), read) as call:
            begun: set[int] = set()
            scores = None
            async for delta in call.deltas():
                sample, first = call.samples[delta.index], delta.index not in begun
                if not begun:
                    scores = vllm_messages.input_logprobs(call.samples[0].request)
                begun.add(delta.index)
                if message.stream and delta.token_ids:
                    yield vllm_messages.chunk(sample, delta, scores if first else None)
                if message.stream and delta.finish_reason:
                    yield vllm_messages.complete(sample, scores)
            for sample in () if message.stream else call.samples:
                yield vllm_messages.complete(sample, scores)

    async def Abort(self, message: Any) -> Any:
        self._calls.abort(message.request_ids)
        return vllm.AbortResponse()

    async def HealthCheck(self, message: Any) -> Any:
        problem = self._calls.unavailable
        return vllm.HealthCheckResponse(healthy=not problem, message=problem or "serving")

    async def FlushCache(self, message: Any) -> Any:
        check_number("timeout_s", message.timeout_s, 0)
        deadline = time.monotonic() + message.timeout_s
        while not await self._calls.flush_cache():
            if not message.timeout_s:
                return common.FlushCacheResponse(success=False, message="requests are in flight")
            if time.monotonic() > deadline:
                raise RpcError(StatusCode.DEADLINE_EXCEEDED, "requests are still in flight")
            await asyncio.sleep(FLUSH_RETRY_SECONDS)
        return common.FlushCacheResponse(success=True, message="the prefix cache is empty")

    async def GetModelInfo(self, message: Any) -> Any:
        engine, name = self._calls.engine, self._calls.options.model_name
        return await asyncio.to_thread(model_info, engine, name)

    async def GetServerInfo(self, message: Any) -> Any:
        engine = self._calls.engine
        return vllm.GetServerInfoResponse(
            server_type="vllm-grpc",  # names the protocol
            active_requests=len(self._calls.open),
            is_paused=bool(self._calls.unavailable),
            last_receive_timestamp=self._calls.last_arrival,
            uptime_seconds=time.monotonic() - self._started_at,
            data_parallel_size=1,
            block_size=engine.scheduler.capacity.page_size,
            max_num_seqs=engine.scheduler.capacity.sequences,
            model_dtype=engine.pair.target.config.dtype,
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
        if (tokenizer := self._calls.engine.rules.tokenizer) is None:
            raise RpcError(StatusCode.FAILED_PRECONDITION, "this model has no tokenizer")
        if self._archive is None:
            build = asyncio.to_thread(tokenizer_archive, tokenizer.folder)
            self._archive = asyncio.create_task(build)
        archive, digest = await asyncio.shield(self._archive), hashlib.sha256()
        for start in range(0, len(archive), ARCHIVE_CHUNK_BYTES):
            digest.update(data := archive[start : start + ARCHIVE_CHUNK_BYTES])
            last = start + len(data) == len(archive)
            yield common.GetTokenizerChunk(data=data, sha256=digest.hexdigest() if last else "")
