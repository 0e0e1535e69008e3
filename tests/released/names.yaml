# What release 0.1.0 showed its users, in its docs and its `--help`. Never edit a name here.

# Each callable, with its parameters in order.
callables:
  eaglejax.LLM: [model, speculative_config, dtype, max_model_len, max_num_seqs,
    max_num_batched_tokens, block_size, num_blocks, gpu_memory_utilization, enable_prefix_caching,
    tensor_parallel_size, enforce_eager, attention_backend, seed, revision, trust_remote_code,
    logprobs_mode, quantization]
  eaglejax.SamplingParams: [n, temperature, top_k, top_p, min_p, seed, max_tokens, min_tokens, stop,
    stop_token_ids, ignore_eos, presence_penalty, frequency_penalty, repetition_penalty, logit_bias,
    logprobs, prompt_logprobs, structured_outputs]
  eaglejax.StructuredOutputsParams: [json, json_object, regex, choice, grammar,
    disable_any_whitespace, whitespace_pattern]
  eaglejax.compiler_options: []
  eaglejax.generate: [target, head, prompt_ids, prompt_lengths, key, max_new_tokens, temperature,
    top_k, top_p, min_p, eos_token_ids, pad_token_id, speculative_config, attention_backend,
    logprobs_mode]
  eaglejax.head_loss: [head, target, token_ids, loss_mask, steps]
  eaglejax.load_head: [path, target, aux_layers, revision, quantization]
  eaglejax.load_target: [model, dtype, mesh, param_dtype, revision, quantization]
  eaglejax.save: [model, folder, overwrite]
  eaglejax.score: [target, token_ids, lengths, temperature]
  eaglejax.watch_rounds: [target, head, prompt_ids, speculative_config, max_new_tokens]
  eaglejax.LLM.generate: [prompts, sampling_params, use_tqdm]
  eaglejax.LLM.chat: [messages, sampling_params, chat_template_kwargs, tools, use_tqdm]
  eaglejax.LLM.stream: [prompt, sampling_params, chat_template_kwargs, tools]
  eaglejax.LLM.warm_up: []
  eaglejax.LLM.update_weights: [target, head]
  eaglejax.LLM.close: []
  eaglejax.serve.client.Client: [address, api_key, ssl_ca_certs]
  eaglejax.serve.client.Client.stream: [prompt, sampling_params, enable_thinking, tools, cache_salt,
    timeout]
  eaglejax.serve.client.Client.close: []

# How many of them may be given by position, where that is not all.
positional:
  eaglejax.SamplingParams: 0
  eaglejax.StructuredOutputsParams: 0
  eaglejax.generate: 4
  eaglejax.load_head: 2
  eaglejax.LLM.generate: 2
  eaglejax.LLM.chat: 3
  eaglejax.LLM.stream: 3
  eaglejax.serve.client.Client.stream: 2

other names: [eaglejax.EaglejaxError, eaglejax.cpu.native.available]
runnable modules: [eaglejax, eaglejax.serve]
loggers: [eaglejax, eaglejax.compile, eaglejax.progress]

model flags: &model [--model, --revision, --trust-remote-code, --no-trust-remote-code,
  --speculative-config, --config, --dtype, --max-model-len, --max-num-seqs,
  --max-num-batched-tokens, --block-size, --num-blocks, --gpu-memory-utilization,
  --enable-prefix-caching, --no-enable-prefix-caching, --tensor-parallel-size, --enforce-eager,
  --no-enforce-eager, --attention-backend, --seed, --logprobs-mode, --quantization]
sampling flags: &sampling [--temperature, --top-k, --top-p, --min-p, --max-tokens, --stop,
  --ignore-eos, --no-ignore-eos]
commands:
  eaglejax: [[--version]]
  eaglejax generate: [*model, *sampling, [--prompt, --prompts, --output, --overwrite, --raw,
    --compare, --color, --json, --json-schema, --json-object, --regex, --choice, --grammar,
    --structured-outputs]]
  eaglejax chat: [*model, *sampling, [--system, --color]]
  eaglejax check: [*model, [--json]]
  eaglejax bench: [*model, *sampling, [--prompts, --every, --concurrency, --pairs, --scaling,
    --server, --api-key, --ssl-ca-certs, --json]]
  eaglejax serve: [*model, [--host, --port, --metrics-port, --http-port, --tool-call-parser,
    --reasoning-parser, --served-model-name, --api-key, --allow-unauthenticated, --ssl-certfile,
    --ssl-keyfile, --max-queue, --drain-seconds]]
  eaglejax train: [[--output, --model, --revision, --config, --dtype, --quantization, --data,
    --regenerate, --corpus-minutes, --corpus-tokens, --train-minutes, --train-steps, --max-length,
    --from-head, --method, --head-width, --head-layers, --head-drafts, --layout,
    --tensor-parallel-size, --overwrite]]
  eaglejax cache: [[--json]]
  eaglejax compile: [*model, [--device, --batch, --context, --json]]

presets: [deepseek-v3, gemma-3-4b, gemma-4-26b-a4b, gemma-4-e4b, glm-4.5-air, glm-4.7-flash,
  llama-3.1-8b, llama-3.1-8b-dflash, llama-3.3-70b, mistral-7b, qwen3-1.7b, qwen3-30b-a3b, qwen3-4b,
  qwen3-4b-dflash, qwen3-4b-dflash-deepspec, qwen3-4b-dspark, qwen3-8b, qwen3-8b-awq,
  qwen3-8b-dflash, qwen3-8b-dflash-deepspec, qwen3-8b-dflash-redhat, qwen3-8b-dspark,
  qwen3-next-80b, qwen3.5-0.8b, qwen3.5-27b, qwen3.5-35b-a3b, smollm2-135m]
