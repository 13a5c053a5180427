"""Communication between ranks: the transport's interface, and the exchanges built on it."""
