"""The routes that update and pause a server, as SGLang, vLLM and prime-rl have them."""
