"""`treadle bench`: a load test for any OpenAI-compatible server.

Start at `experiments.py`, whose `measure` is the way in from Python. An experiment is made of runs (`run.py`). A run
takes requests from `workloads.py`, sends them to a server (`target.py`) and times each stream (`driver.py`).
`figures.py` turns the timings into the report, and `reporting/` shows it.

"The harness" is the load test's own process. Filler is the random text of made-up prompts (`filler.py`). A round is one
repeat of an experiment's runs, and a sweep is the search for the most load that meets the latency objective.
"""
