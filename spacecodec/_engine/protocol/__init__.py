"""What crosses between the parent and its workers."""
