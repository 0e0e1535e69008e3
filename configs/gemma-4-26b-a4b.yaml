# Not run with real weights. Its RoPE, and its five sliding layers to each full one, are Gemma 4's
# defaults.
version: 1
model: google/gemma-4-26B-A4B-it
shapes:
  target:
    architectures: [Gemma4ForConditionalGeneration]
    model_type: gemma4
    text_config:
      num_hidden_layers: 30
      hidden_size: 2816
      hidden_size_per_layer_input: 0
      intermediate_size: 2112
      enable_moe_block: true
      num_experts: 128
      top_k_experts: 8
      moe_intermediate_size: 704
      num_attention_heads: 16
      num_key_value_heads: 8
      head_dim: 256
      attention_k_eq_v: true
      num_global_key_value_heads: 2
      global_head_dim: 512
      vocab_size: 262144
      max_position_embeddings: 262144
      sliding_window: 1024
      final_logit_softcapping: 30.0
