"""Delta nets, experts and attention, through the seams that transformers' layers have."""
