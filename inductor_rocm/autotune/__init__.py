"""Choose between the vendor library and our templates by measuring them on the GPU."""
