"""What the training loop does with the gradients: its optimizer steps and its `zero_grad` calls."""
