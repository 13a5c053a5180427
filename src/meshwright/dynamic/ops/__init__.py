"""What each of torch's operations does when an operand is a distributed tensor."""
