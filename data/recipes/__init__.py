"""A sample to tensors, for each job."""
