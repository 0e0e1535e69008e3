# Not run with real weights. It drafts with the MTP layer in its own checkpoint.
version: 1
model: Qwen/Qwen3.5-0.8B
shapes:
  target:
    architectures: [Qwen3_5ForConditionalGeneration]
    model_type: qwen3_5
    tie_word_embeddings: true
    text_config:
      num_hidden_layers: 24
      full_attention_interval: 4
      mtp_num_hidden_layers: 1
      hidden_size: 1024
      intermediate_size: 3584
      num_attention_heads: 8
      num_key_value_heads: 2
      head_dim: 256
      linear_num_key_heads: 16
      linear_num_value_heads: 16
      vocab_size: 248320
      max_position_embeddings: 262144
      rope_theta: 10000000
