"""The operations: for each its checks, its call, its operator and its derivative."""
