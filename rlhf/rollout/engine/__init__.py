"""The sampler that runs in the training process: its scheduler, KV store and decode step."""
