"""What the papers lack, and the parts of the benchmark that run in processes of their own."""
