"""What both the gateway and the workers read of a model: its files, tokenizer and fingerprint."""
