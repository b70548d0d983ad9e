"""llama-server's own API: /completion, /tokenize, /props and /slots. Start at completion.py."""
