"""Stock Hugging Face models, run on packs of tokens with shared prefixes and no padding."""
