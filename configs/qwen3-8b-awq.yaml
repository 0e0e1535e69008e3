# Not run with real weights. The head was trained for the unquantised target, and its layer is
# assumed to have the target's shape.
version: 1
model: Qwen/Qwen3-8B-AWQ
speculative_config:
  method: eagle3
  model: RedHatAI/Qwen3-8B-speculator.eagle3
shapes:
  target:
    architectures: [Qwen3ForCausalLM]
    model_type: qwen3
    num_hidden_layers: 36
    hidden_size: 4096
    intermediate_size: 12288
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    rms_norm_eps: 1.0e-6
    vocab_size: 151936
    max_position_embeddings: 40960
    tie_word_embeddings: false
    rope_theta: 1000000
    quantization_config:
      quant_method: awq
      bits: 4
      group_size: 128
      version: gemm
      zero_point: true
  head:
    model_type: llama
    num_hidden_layers: 1
    hidden_size: 4096
    intermediate_size: 12288
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    rms_norm_eps: 1.0e-6
    vocab_size: 151936
    draft_vocab_size: 32000
    norm_before_residual: true
