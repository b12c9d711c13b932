"""The shapes of each model family, and transformers' classes set up for them."""
