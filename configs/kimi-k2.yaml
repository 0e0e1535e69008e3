# Not run with real weights. It has no MTP layer, and its tokenizer must be converted for text.
version: 1
model: moonshotai/Kimi-K2-Instruct
shapes:
  target:
    architectures: [DeepseekV3ForCausalLM]
    model_type: kimi_k2
    num_hidden_layers: 61
    first_k_dense_replace: 1
    num_nextn_predict_layers: 0
    hidden_size: 7168
    intermediate_size: 18432
    n_routed_experts: 384
    n_shared_experts: 1
    num_experts_per_tok: 8
    n_group: 1
    topk_group: 1
    routed_scaling_factor: 2.827
    moe_intermediate_size: 2048
    num_attention_heads: 64
    q_lora_rank: 1536
    kv_lora_rank: 512
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 128
    rms_norm_eps: 1.0e-6
    vocab_size: 163840
    max_position_embeddings: 131072
    rope_theta: 50000
    rope_scaling:
      type: yarn
      factor: 32
      original_max_position_embeddings: 4096
      beta_fast: 1.0
      beta_slow: 1.0
      mscale: 1.0
      mscale_all_dim: 1.0
    quantization_config:
      quant_method: fp8
      weight_block_size: [128, 128]
