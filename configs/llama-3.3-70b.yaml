# Not run with real weights. The head is 6144 wide and has its own embedding; its other
# shapes are assumed. Loading reads the checkpoint's own config, never these.
version: 1
model: meta-llama/Llama-3.3-70B-Instruct
speculative_config:
  method: eagle3
  model: yuhuili/EAGLE3-LLaMA3.3-Instruct-70B
shapes:
  target:
    architectures: [LlamaForCausalLM]
    model_type: llama
    num_hidden_layers: 80
    hidden_size: 8192
    intermediate_size: 28672
    num_attention_heads: 64
    num_key_value_heads: 8
    head_dim: 128
    rms_norm_eps: 1.0e-5
    vocab_size: 128256
    max_position_embeddings: 131072
    tie_word_embeddings: false
    rope_theta: 500000
    rope_scaling:
      rope_type: llama3
      factor: 8.0
      low_freq_factor: 1.0
      high_freq_factor: 4.0
      original_max_position_embeddings: 8192
  head:
    model_type: llama
    num_hidden_layers: 1
    hidden_size: 6144
    intermediate_size: 16384
    num_attention_heads: 48
    num_key_value_heads: 8
    head_dim: 128
    rms_norm_eps: 1.0e-5
    vocab_size: 128256
    draft_vocab_size: 32000
    target_hidden_size: 8192
