# Not run with real weights. It names no head, so it drafts by n-gram lookup.
# v0.1 is the version with a sliding window.
version: 1
model: mistralai/Mistral-7B-Instruct-v0.1
shapes:
  target:
    architectures: [MistralForCausalLM]
    model_type: mistral
    num_hidden_layers: 32
    hidden_size: 4096
    intermediate_size: 14336
    num_attention_heads: 32
    num_key_value_heads: 8
    rms_norm_eps: 1.0e-5
    vocab_size: 32000
    max_position_embeddings: 32768
    sliding_window: 4096
    rope_theta: 10000
