"""Which implementation a tensor gets, DTensors, and the card's limits."""
