"""The alternative lowerings of `choices.Way`. Each applies only when the search enables it."""
