"""OpenAI's Responses API.

Start at call.py, which parses a call for routes.py. input_items.py reads the conversation, and tools.py the tools.
formatter.py writes the reply, whose items are in output_items.py. store.py keeps responses for later calls.
"""
