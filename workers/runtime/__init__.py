"""Makes a worker of an engine: its start-up, its thread, commands in and reports out.

Start at worker.py. startup.py plans the memory and loads the model. command_handler.py takes the daemon's commands to
the engine, report_buffer.py gathers the events that go back, and watchdog.py notices when the thread has hung.
drivers.py joins that thread to a decoder's engine or an encoder's, and tiered_driver.py adds the page store.
"""
