# Not run with real weights. The head's shapes are those of its training config.
version: 1
model: Qwen/Qwen3-4B
speculative_config:
  method: eagle3
  model: AngelSlim/Qwen3-4B_eagle3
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
    model_type: llama
    num_hidden_layers: 1
    hidden_size: 2560
    intermediate_size: 9728
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    rms_norm_eps: 1.0e-6
    vocab_size: 151936
    draft_vocab_size: 32000
    rope_theta: 1000000
