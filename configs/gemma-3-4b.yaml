# Not run with real weights. It names no head, so it drafts by n-gram lookup.
# Like the checkpoint's own config, this leaves the heads and the vocabulary to Gemma 3's defaults.
version: 1
model: google/gemma-3-4b-it
shapes:
  target:
    architectures: [Gemma3ForConditionalGeneration]
    model_type: gemma3
    text_config:
      num_hidden_layers: 34
      hidden_size: 2560
      intermediate_size: 10240
      sliding_window: 1024
      rope_scaling:
        rope_type: linear
        factor: 8.0
