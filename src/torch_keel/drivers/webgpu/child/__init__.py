"""The child process. It starts without the package's own `__init__`, so it imports neither PyTorch nor the language."""
