"""The sources of settings: the command line, TREADLE_* variables, the --config file and llama-server's variables.

Each gives a list of `GivenValue`, so start at `given.py`. The peers are llama-server and KoboldCpp, whose own flags
are in the table of `peer_flags.py`.
"""
