# Not run with real weights. The head's shapes are assumed from the target's.
version: 1
model: Qwen/Qwen3-30B-A3B
speculative_config:
  method: eagle3
  model: AngelSlim/Qwen3-a3B_eagle3
shapes:
  target:
    architectures: [Qwen3MoeForCausalLM]
    model_type: qwen3_moe
    num_hidden_layers: 48
    hidden_size: 2048
    intermediate_size: 6144
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    vocab_size: 151936
    max_position_embeddings: 40960
    rope_theta: 1000000
  head:
    model_type: llama
    num_hidden_layers: 1
    hidden_size: 2048
    intermediate_size: 6144
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    vocab_size: 151936
    draft_vocab_size: 32000
    rope_theta: 1000000
