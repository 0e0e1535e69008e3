# The bundled pair: "auto" finds the head in the package.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
speculative_config: auto
shapes:
  target:
    architectures: [LlamaForCausalLM]
    model_type: llama
    num_hidden_layers: 30
    hidden_size: 576
    intermediate_size: 1536
    num_attention_heads: 9
    num_key_value_heads: 3
    head_dim: 64
    rms_norm_eps: 1.0e-5
    vocab_size: 49152
    max_position_embeddings: 8192
    tie_word_embeddings: true
    rope_theta: 100000
  head:
    model_type: llama
    num_hidden_layers: 1
    hidden_size: 576
    intermediate_size: 1536
    num_attention_heads: 9
    num_key_value_heads: 3
    head_dim: 64
    rms_norm_eps: 1.0e-5
    vocab_size: 49152
    draft_vocab_size: 10240
    rope_theta: 100000
    fc_norm: true
    norm_output: true
    eagle_aux_hidden_state_layer_ids: [0, 22, 30]
