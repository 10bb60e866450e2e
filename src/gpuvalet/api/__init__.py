"""The Python API. Only what `gpuvalet.__all__` names is public."""
