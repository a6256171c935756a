"""Making the fleet's head from group means: statistics, a discriminant, training and rounding."""
