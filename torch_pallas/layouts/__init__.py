"""Each target's tiling rules, and the repairs that change how a call's blocks are laid out."""
