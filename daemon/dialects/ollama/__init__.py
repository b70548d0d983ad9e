"""Ollama's API: chat, generate and embed, and the routes by which its clients find a model.

Start at generation.py, whose replies formatter.py writes. models.py describes the model, and embed.py embeds.
"""
