"""Our record of a `pallas_call`: reading it, analysing it and emitting it."""
