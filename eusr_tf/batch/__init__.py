"""The batch of `eusr upscale`: input files, output names, planning and execution."""
