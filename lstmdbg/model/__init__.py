"""The LSTM: its ops as generators, the tape they write, losses and optimizers. NumPy only."""
