"""Order and position: which sample comes next, on which rank, and the cursor that resumes it."""
