"""Summarises a load test's report, and shows it in a terminal or as a web page.

Start at `tables.py`, which puts the report into words and tables for both `console.py` and `html_page.py`.
`summaries.py` works out the medians and ratios over rounds that the report holds.
"""
