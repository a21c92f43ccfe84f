"""A thin matmul whose result is added to a layer's, as a LoRA adapter's is in both passes."""
