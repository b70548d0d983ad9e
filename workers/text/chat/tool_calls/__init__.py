"""How models write tool calls.

formats.py is the table of formats, written in the spellings of spelling.py. notations.py says how arguments are written
where that is not JSON, and argument_readers.py turns those into JSON as they stream.
"""
