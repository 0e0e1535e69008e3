# Not run with real weights. It drafts with the MTP layer in its own checkpoint.
version: 1
model: zai-org/GLM-4.7-Flash
shapes:
  target:
    architectures: [Glm4MoeLiteForCausalLM]
    model_type: glm4_moe_lite
    num_hidden_layers: 47
    first_k_dense_replace: 1
    num_nextn_predict_layers: 1
    hidden_size: 2048
    intermediate_size: 10240
    n_routed_experts: 64
    n_shared_experts: 1
    num_experts_per_tok: 4
    routed_scaling_factor: 1.8
    moe_intermediate_size: 1536
    num_attention_heads: 20
    q_lora_rank: 768
    kv_lora_rank: 512
    qk_nope_head_dim: 192
    qk_rope_head_dim: 64
    v_head_dim: 256
    rms_norm_eps: 1.0e-5
    vocab_size: 154880
    max_position_embeddings: 202752
    rope_theta: 1000000
