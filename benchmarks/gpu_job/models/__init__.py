"""Generated Llama checkpoints, in pairs of which one can draft for the other."""
