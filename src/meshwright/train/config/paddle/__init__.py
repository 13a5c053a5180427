"""The keys of PaddleNLP's run configs: what they are, what they become, and which do nothing."""
