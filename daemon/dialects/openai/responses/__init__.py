"""OpenAI's Responses API, without stored responses: each call brings its whole conversation.

Start at routes.py. input_items.py reads the conversation, and formatter.py writes the reply.
"""
