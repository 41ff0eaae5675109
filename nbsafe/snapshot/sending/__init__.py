"""In the kernel: the snapshot of a call, change detection and set-up cells."""
