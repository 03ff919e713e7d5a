"""How a plan is described in torch's graphs: its handle, its result shapes and its FLOP count."""
