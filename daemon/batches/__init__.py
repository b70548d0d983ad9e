"""`treadle batch`: answers a file of requests in OpenAI's batch format.

Start with `run_batch` in `run.py`. It reads lines (`input_file.py`), leaves out those that an earlier run answered
(`answered.py`), has a target answer the others (`targets.py`), and appends each result (`output_file.py`).
"""
