"""What an answer may hold: grammars, JSON schemas, tool calls and banned phrases.

The daemon turns a request's schema, grammar or regular expression into llguidance's form with translator.py, which is
the place to start. schemas/ writes the grammar of a JSON schema, gbnf/ translates GBNF, and answer_grammar.py writes
the grammar of a whole chat answer. A worker then follows the result with grammars.py, on the threads of
grammar_threads.py, and watches for banned phrases with banned_phrases.py.
"""
