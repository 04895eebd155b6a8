"""How the tools open and use each shipped job's models. A script names these functions in its Job."""
