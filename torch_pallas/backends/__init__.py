"""Where programs go: each family of targets lowers, compiles and simulates; each device runs."""
