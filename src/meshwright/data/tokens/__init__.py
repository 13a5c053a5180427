"""Token ids on disk: tokenizing, Megatron-LM's `.bin`/`.idx` files, their order and blends."""
