"""Using a trained generator: upscaling and export."""
