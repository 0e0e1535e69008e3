# Not run with real weights. The head's shapes are as third parties report them.
version: 1
model: meta-llama/Llama-3.1-8B-Instruct
speculative_config:
  method: dflash
  model: z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat
shapes:
  target:
    architectures: [LlamaForCausalLM]
    model_type: llama
    num_hidden_layers: 32
    hidden_size: 4096
    intermediate_size: 14336
    num_attention_heads: 32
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
    architectures: [DFlashDraftModel]
    model_type: qwen3
    num_hidden_layers: 5
    hidden_size: 4096
    intermediate_size: 12288
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    rms_norm_eps: 1.0e-6
    rope_theta: 1000000
    vocab_size: 128256
    block_size: 10
    dflash_config:
      mask_token_id: 128002
      target_layer_ids: [1, 8, 15, 22, 29]
