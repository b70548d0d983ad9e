"""Writes the grammar of a JSON schema, in llguidance's Lark. It runs in the `Sandbox` of translator.py.

llguidance has a compiler for schemas, but it lets a number's digits run for ever, takes neither 64-bit bounds
nor look-aheads, and cannot say where in a schema it failed.

A grammar may allow less than its schema does, such as one order of keys. Where it allows more, faults.py records
the keyword as "loosened".

Start with writer.py. It has branches.py resolve references and unions, and subschema.py read keywords. Lexemes come
from numbers.py and strings.py, which uses patterns.py and formats.py. syntaxes.py has the notations other than
JSON. rules.py collects the Lark, and probe.py asks llguidance what a lexeme matches.
"""
