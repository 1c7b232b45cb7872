"""The local HTTP server: OpenAI's, Anthropic's and llama.cpp's APIs over one worker thread."""
