"""All that touches the private parts of torch. `patches.py` lists every change to torch."""
