"""Our sm90 payloads beside hand-written Triton. `main.py` says how they are judged."""
