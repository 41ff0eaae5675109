"""What workers hold, as far as the kernel can tell, for the rules that compare that with what the kernel holds."""
