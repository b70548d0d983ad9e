"""Anthropic's Messages API.

Start at routes.py. conversation.py reads the messages and tools, and formatter.py writes the reply.
"""
