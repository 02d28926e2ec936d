"""Values as bytes: streams, the packing of plain values, and pickling."""
