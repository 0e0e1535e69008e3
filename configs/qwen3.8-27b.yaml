# Not run with real weights. It has Qwen3.5-27B's shapes, and drafts with its own MTP layer.
version: 1
model: Qwen/Qwen3.8-27B
shapes:
  target:
    architectures: [Qwen3_5ForConditionalGeneration]
    model_type: qwen3_5
    text_config:
      num_hidden_layers: 64
      full_attention_interval: 4
      mtp_num_hidden_layers: 1
      hidden_size: 5120
      intermediate_size: 17408
      num_attention_heads: 24
      num_key_value_heads: 4
      head_dim: 256
      linear_num_key_heads: 16
      linear_num_value_heads: 48
      vocab_size: 248320
      max_position_embeddings: 262144
      rope_theta: 10000000
      output_gate_type: swish
