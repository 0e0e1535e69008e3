# Not run with real weights. The head's shapes are those of its training config.
version: 1
model: Qwen/Qwen3-4B
speculative_config:
  method: dspark
  model: deepseek-ai/dspark_qwen3_4b_block7
shapes:
  target:
    architectures: [Qwen3ForCausalLM]
    model_type: qwen3
    num_hidden_layers: 36
    hidden_size: 2560
    intermediate_size: 9728
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    rms_norm_eps: 1.0e-6
    vocab_size: 151936
    max_position_embeddings: 40960
    tie_word_embeddings: true
    rope_theta: 1000000
  head:
    architectures: [Qwen3DSparkModel]
    model_type: qwen3
    num_hidden_layers: 5
    hidden_size: 2560
    intermediate_size: 9728
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    rms_norm_eps: 1.0e-6
    rope_theta: 1000000
    vocab_size: 151936
    block_size: 7
    mask_token_id: 151669
    target_layer_ids: [1, 9, 17, 25, 33]
    markov_rank: 256
