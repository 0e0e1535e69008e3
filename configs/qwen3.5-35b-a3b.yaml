# Not run with real weights. It drafts with the MTP layer in its own checkpoint.
version: 1
model: Qwen/Qwen3.5-35B-A3B
shapes:
  target:
    architectures: [Qwen3_5MoeForConditionalGeneration]
    model_type: qwen3_5_moe
    text_config:
      num_hidden_layers: 40
      full_attention_interval: 4
      mtp_num_hidden_layers: 1
      hidden_size: 2048
      num_experts: 256
      num_experts_per_tok: 8
      moe_intermediate_size: 512
      shared_expert_intermediate_size: 512
      num_attention_heads: 16
      num_key_value_heads: 2
      head_dim: 256
      linear_num_key_heads: 16
      linear_num_value_heads: 32
      vocab_size: 248320
      max_position_embeddings: 262144
      rope_theta: 10000000
