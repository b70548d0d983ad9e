"""What is particular to chats, in any dialect.

prompt.py turns messages into tokens. answer_format.py decides what the answer may hold, and makes its grammar.
answer_reader.py splits the generated text into reasoning, content and tool calls.
"""
