"""`seedspec serve` as people type `vllm serve`."""
