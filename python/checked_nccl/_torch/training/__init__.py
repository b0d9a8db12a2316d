"""What DDP, FSDP, optimizers and libraries of metrics are doing."""
