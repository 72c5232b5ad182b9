"""DFlash and DSpark draft models, which predict a block of tokens in one forward pass."""
