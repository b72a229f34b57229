"""What is going on, in numbers. It only reads, and counts only the rows that it is given."""
