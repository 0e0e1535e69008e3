# Not run with real weights. The head's layer is assumed to have the target's shape.
version: 1
model: Qwen/Qwen3-1.7B
speculative_config:
  method: eagle3
  model: AngelSlim/Qwen3-1.7B_eagle3
shapes:
  target:
    architectures: [Qwen3ForCausalLM]
    model_type: qwen3
    num_hidden_layers: 28
    hidden_size: 2048
    intermediate_size: 6144
    num_attention_heads: 16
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
    hidden_size: 2048
    intermediate_size: 6144
    num_attention_heads: 16
    num_key_value_heads: 8
    head_dim: 128
    rms_norm_eps: 1.0e-6
    vocab_size: 151936
    draft_vocab_size: 32000
    rope_theta: 1000000
