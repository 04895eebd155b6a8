"""BERT that cross-attends to a picture: its network, losses and files."""
