"""The flags: what they are (settings.py) and which values are in force (state.py)."""
