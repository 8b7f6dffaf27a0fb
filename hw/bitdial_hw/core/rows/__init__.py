"""The row unit, which runs ROW instructions: normalization, softmax, products and transposition."""
