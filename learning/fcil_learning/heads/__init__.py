"""From group means to the fleet's head: statistics, a discriminant, training and rounding."""
