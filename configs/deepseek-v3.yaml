# Not run with real weights. It drafts with the MTP layer in its own checkpoint.
version: 1
model: deepseek-ai/DeepSeek-V3
shapes:
  target:
    architectures: [DeepseekV3ForCausalLM]
    model_type: deepseek_v3
    num_hidden_layers: 61
    first_k_dense_replace: 3
    num_nextn_predict_layers: 1
    hidden_size: 7168
    intermediate_size: 18432
    n_routed_experts: 256
    n_shared_experts: 1
    num_experts_per_tok: 8
    n_group: 8
    topk_group: 4
    routed_scaling_factor: 2.5
    moe_intermediate_size: 2048
    num_attention_heads: 128
    q_lora_rank: 1536
    kv_lora_rank: 512
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 128
    rms_norm_eps: 1.0e-6
    vocab_size: 129280
    max_position_embeddings: 163840
    rope_theta: 10000
    rope_scaling:
      type: yarn
      factor: 40
      original_max_position_embeddings: 4096
      mscale: 1.0
      mscale_all_dim: 1.0
    quantization_config:
      quant_method: fp8
      weight_block_size: [128, 128]
