"""What a gateway asks about the model, the load and the tokenizer."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as vllm

from eaglejax.engine.core import Engine
from eaglejax.models.hub import SMALL_FILES
from eaglejax.models.settings import Settings
from eaglejax.serve.calls import Calls
from eaglejax.serve.metrics import cache_usage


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
        config = Settings.read_optional(tokenizer.folder / "config.json")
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
        num_used_tokens=scheduler.ledger.held[0] * scheduler.capacity.page_size,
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
