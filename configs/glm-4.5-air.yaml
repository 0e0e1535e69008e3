# Not run with real weights. It drafts with the MTP layer in its own checkpoint.
version: 1
model: zai-org/GLM-4.5-Air
shapes:
  target:
    architectures: [Glm4MoeForCausalLM]
    model_type: glm4_moe
    num_hidden_layers: 46
    first_k_dense_replace: 1
    num_nextn_predict_layers: 1
    hidden_size: 4096
    intermediate_size: 10944
    n_routed_experts: 128
    n_shared_experts: 1
    num_experts_per_tok: 8
    moe_intermediate_size: 1408
    num_attention_heads: 96
    num_key_value_heads: 8
    head_dim: 128
    attention_bias: true
    rms_norm_eps: 1.0e-5
    vocab_size: 151552
    max_position_embeddings: 131072
    partial_rotary_factor: 0.5
    rope_theta: 1000000
