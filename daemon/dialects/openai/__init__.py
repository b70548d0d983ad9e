"""OpenAI's API: chat completions, text completions, responses and the list of models.

Start at chat_completions.py.
"""
