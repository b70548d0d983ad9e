"""The wire formats of the servers that Treadle stands in for: openai/, anthropic/, llama/, kobold/ and ollama/.

A dialect only parses a body to a `GenerationRequest`, and formats the events that come back. Start at endpoint.py,
which defines that contract with reply_formatter.py, and runs it for every generation route. reply_stream.py sends a
stream. shared_fields.py has the fields that all of them take, and peer_fields.py says which of the other servers'
fields are honoured or refused.
"""
