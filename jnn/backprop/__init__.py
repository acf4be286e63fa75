"""What an explicit backward pass gives: gradients, traces, per-example values, rules, a checker."""
