"""From a name to placed weights: the hub, conversion, placement and fitting."""
