"""Translates GBNF, the grammar format of llama.cpp, to llguidance's Lark without changing its meaning.

Start with lark.py, which writes the translation. parser.py reads the text into the trees of expressions.py.
regular.py finds the regular parts of those trees, and rewrites.py makes them larger. lexemes.py chooses the parts that
llguidance's greedy lexer may match whole, by exploring automaton.py's automaton. On a worker, tokens.py looks up the
tokens that a grammar names.
"""
