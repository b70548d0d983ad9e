"""KoboldCpp's API. generate.py has its generation routes, and routes.py lists those with all the others."""
