"""What tools.prepare does with the importers' items: split and shuffle them, check their media, and store them."""
