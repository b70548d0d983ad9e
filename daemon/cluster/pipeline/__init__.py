"""A worker that is several processes, each on its own node or GPU with a run of the layers (--pipeline-parallel-size).

Start with host.py, which groups a cluster's places into pipelines. pipeline.py plans one, and keeps its stages running.
connection.py makes them look like one worker to its supervisor. What a stage does is in workers/stages/.
"""
