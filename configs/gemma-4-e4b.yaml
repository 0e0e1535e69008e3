# Not run with real weights. Its RoPE, and its five sliding layers to each full one, are Gemma 4's
# defaults. The assistant's shapes are assumed.
version: 1
model: google/gemma-4-E4B-it
speculative_config:
  method: mtp
  model: google/gemma-4-E4B-it-assistant
shapes:
  target:
    architectures: [Gemma4ForConditionalGeneration]
    model_type: gemma4
    text_config:
      num_hidden_layers: 42
      num_kv_shared_layers: 18
      hidden_size: 2560
      hidden_size_per_layer_input: 256
      intermediate_size: 10240
      num_attention_heads: 8
      num_key_value_heads: 2
      head_dim: 256
      global_head_dim: 512
      vocab_size: 262144
      max_position_embeddings: 131072
      sliding_window: 512
      final_logit_softcapping: 30.0
  head:
    model_type: gemma4_assistant
    backbone_hidden_size: 2560
    use_ordered_embeddings: true
    text_config:
      num_hidden_layers: 4
      layer_types: [sliding_attention, sliding_attention, sliding_attention, full_attention]
      hidden_size: 256
      hidden_size_per_layer_input: 0
      intermediate_size: 2048
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 256
      global_head_dim: 512
      vocab_size: 262144
      sliding_window: 512
