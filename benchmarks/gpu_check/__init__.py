"""`make gpu-check`: what to run first on a GPU. parts.py has the checks; runner.py runs them and words the report."""
