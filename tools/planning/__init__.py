"""The parts of tools.plan: a device that only counts bytes, the largest micro-batch, and a trial step on both."""
