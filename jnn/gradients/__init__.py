"""What an explicit backward pass gives: gradients, checks, traces and other learning rules."""
