"""What optimizers and their loss scaling need on the device."""
