"""What is multiplied: formats, shapes, strides and the epilogue's terms."""
