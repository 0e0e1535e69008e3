# Not run with real weights. It drafts with the MTP layer in its own checkpoint.
version: 1
model: Qwen/Qwen3-Next-80B-A3B-Instruct
shapes:
  target:
    architectures: [Qwen3NextForCausalLM]
    model_type: qwen3_next
    num_hidden_layers: 48
    full_attention_interval: 4
    hidden_size: 2048
    intermediate_size: 5120
    num_experts: 512
    num_experts_per_tok: 10
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    vocab_size: 151936
    max_position_embeddings: 262144
    rope_theta: 10000000
