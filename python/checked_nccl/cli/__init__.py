"""The `checked-nccl` command. Only `doctor` imports torch."""
