"""Commands for before and after training: `python -m tools.NAME`, or `triptych NAME` when installed."""
