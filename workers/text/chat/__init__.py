"""Turns a chat's messages into a prompt, and splits the model's answer into reasoning, content and tool calls.

Start at template.py, whose `ChatTemplate` renders and encodes messages. Before that, fitting.py rearranges the messages
that a template would refuse or drop. answer_parser.py reads the answer, in one of the formats of tool_calls/.
"""
