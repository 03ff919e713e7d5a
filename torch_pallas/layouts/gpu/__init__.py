"""How a call's grid and blocks map onto a GPU's programs."""
