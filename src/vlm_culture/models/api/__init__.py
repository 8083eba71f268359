"""Models behind an HTTP API: vLLM, llama.cpp, Ollama or a hosted provider."""
